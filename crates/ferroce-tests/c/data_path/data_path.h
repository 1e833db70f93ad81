/* Two processes run each case in step: the requester posts sends, the target owns the memory that
 * they reach. A TCP connection carries the QP numbers and keeps the two together.
 */
#pragma once
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MIB = 1 << 20, BUFFER = 4 * MIB, DEPTH = 64, MAX_PIECES = 4, MAX_INLINE = 128, BLANK = 0xee };
enum { REMOTE_RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };
enum { ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | REMOTE_RIGHTS };

/* main.c. Soft-RoCE departs from the specification in what a SPECIFIED_CASE checks. */
extern bool requester, target;
extern struct ibv_context *device;
extern int gid_index;
void add_case(const char *name, void (*run)(void), bool for_soft_roce);
__attribute__((noreturn)) void fail(const char *file, int line, const char *what, long got, long wanted);
void swap(const void *mine, void *theirs, size_t size);
void meet(void);

#define DEFINE_CASE(name, for_soft_roce) \
	static void name(void); \
	__attribute__((constructor)) static void add_##name(void) { add_case(#name, name, for_soft_roce); } \
	static void name(void)
#define CASE(name) DEFINE_CASE(name, true)
#define SPECIFIED_CASE(name) DEFINE_CASE(name, false)
#define EQUAL(value, wanted) \
	do { \
		long got_ = (value), wanted_ = (wanted); \
		if (got_ != wanted_) \
			fail(__FILE__, __LINE__, #value, got_, wanted_); \
	} while (0)
#define CHECK(condition) EQUAL(!!(condition), 1)

/* endpoint.c. Each case starts with a fresh endpoint whose QP is in RESET and whose buffer is BLANK. */
struct remote { uint64_t address, key; };
struct settings { int rights, rnr_retry, retry, timeout; };
extern struct endpoint {
	struct ibv_pd *domain;
	struct ibv_comp_channel *channel;
	struct ibv_cq *sends, *receives;
	struct ibv_qp *qp;
	struct ibv_mr *region;
	uint8_t *bytes;
	struct settings settings;
	struct remote peer;
} self;

void open_endpoint(void);
void close_endpoint(void);
void connect_endpoints(void);
void offer(const struct ibv_mr *region); /* the peer aims at this region from now on */
enum ibv_qp_state qp_state(void);
void force_error(void);

struct ibv_sge piece(size_t offset, uint32_t length);
struct ibv_send_wr work(enum ibv_wr_opcode opcode, struct ibv_sge *pieces, int count, uint64_t remote_offset);
int try_post(struct ibv_send_wr request);
void post(enum ibv_wr_opcode opcode, struct ibv_sge local, uint64_t remote_offset);
void post_receive(struct ibv_sge *pieces, int count, uint64_t id);
void receive_into(struct ibv_sge local);
struct ibv_wc next_completion(struct ibv_cq *cq);
struct ibv_wc completed(struct ibv_cq *cq, enum ibv_wc_opcode opcode);
bool is_empty(struct ibv_cq *cq);

/* Bytes `from` and on of an endless stream with no short period. */
void fill(size_t offset, size_t length, size_t from);
bool holds(size_t offset, size_t length, size_t from);
void blank(size_t offset, size_t length);
bool is_blank(size_t offset, size_t length);
