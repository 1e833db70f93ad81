/* What the cases share. A case prints what it sees and judges nothing: Linux's trace is the answer.
 * Both ends of a connection live in the case's process, each with an event channel of its own.
 */
#pragma once
#include <arpa/inet.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct rdma_cm_id Id;
typedef struct rdma_conn_param Param;

enum { PORT = 7471, OTHER_PORT = 7472, UNUSED_PORT = 7499, TIMEOUT_MS = 5000 };

/* main.c */
extern const char *ipv4, *ipv6, *interface;
void add_case(const char *name, void (*run)(void));
#define CASE(name) \
	static void name(void); \
	__attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
	static void name(void)

/* show.c. CALL traces a call's result; MUST ends the case if a step that should work does not. */
#define CALL(call) (errno = 0, show_result(#call, (call)))
#define MUST(call) (errno = 0, require(#call, (call)))
#define FACT(condition) say("%s: %s", #condition, (condition) ? "yes" : "no")
#define VALUE(number) say("%s: %ld", #number, (long)(number))
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
int show_result(const char *call, int result);
void require(const char *call, int result);
void name_qp(const struct ibv_qp *qp, const char *name);
const char *qp_name(uint32_t number);
const char *address_text(const struct sockaddr *address);
const char *gid_text(const void *gid);
void show_event(const struct rdma_cm_event *event);
void show_id(Id *id);
void show_path(Id *id);
void show_state(Id *id);
void show_qp(Id *id);
void show_qp_attributes(Id *id, enum ibv_qp_state state);

/* events.c */
void await_event(struct rdma_event_channel *channel);
struct rdma_cm_event *take_event(Id *id); /* traced, and not acknowledged */
Id *event(Id *id);                        /* traced; returns the event's id */
Id *expect(Id *id, enum rdma_cm_event_type type); /* traced only if it is of another type */
void settle(void);                        /* lets the messages in flight arrive */
void pending(Id *id);                     /* traces the events that have come, or that none has */

/* ids.c. An id's context is its name in the trace. */
struct pair { Id *listener, *client, *server; };
struct sockaddr *at(const char *address, int port);
const char *link_local(void);
const uint8_t *pattern(void); /* 1, 2, 3, ... 255 */
Param *with_data(int length);
int set_int(Id *id, int option, int value);
int set_byte(Id *id, int option, uint8_t value);
Id *new_id(const char *name, enum rdma_port_space space);
Id *bound(const char *name, enum rdma_port_space space, const char *address, int port);
Id *listening(enum rdma_port_space space, const char *address, int port);
void resolve_address(Id *id, const char *address, int port);
void resolve(Id *id, const char *address, int port);
Id *routed(enum rdma_port_space space, const char *address, int port); /* has a QP */
Id *request(Id *listener);                /* traced; the new id has a QP */
struct pair requested(enum rdma_port_space space); /* a quiet start; both ids have QPs */
struct pair established(void);
void finish_handshake(struct pair pair);

/* queues.c */
struct ibv_qp_init_attr *qp_wishes(enum ibv_qp_type type);
void add_qp(Id *id);
struct ibv_qp *own_qp(Id *id);
int move_qp(Id *id, struct ibv_qp *qp, enum ibv_qp_state state);
void post_receive(struct ibv_qp *qp);
void post_send(struct ibv_qp *qp, const struct rdma_ud_param *destination);
void completion(const char *what, struct ibv_cq *cq);
void no_completion(const char *what, struct ibv_cq *cq);
void transfer(struct ibv_qp *from, struct ibv_qp *to, const struct rdma_ud_param *destination);
