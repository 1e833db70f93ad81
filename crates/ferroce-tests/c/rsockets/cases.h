/* Cases for the r* functions. Both ends are in this process, on loopback. */
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "%s:%d: %s (%m)\n", __func__, __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)
#define FAILS(call, number) CHECK((long)(call) == -1 && errno == (number))
#define NAME(address) (struct sockaddr *)&(address), sizeof(address)
#define PATIENCE 30000

struct pair {
	int server, client;
};

/* Binds a new rsocket to a free port, and gives the address. */
int bound(int type, struct sockaddr_in *address);
struct pair connected(void);
void close_pair(struct pair pair);
int option(int socket, int level, int name);
void set_option(int socket, int level, int name, int value);
short await(int socket, short events);
/* Long enough for another thread to go to sleep, most times. Either order must work. */
void pause_briefly(void);
pthread_t start(void *(*work)(void *), int *socket);
void *outcome(pthread_t thread);

void connecting_without_blocking(void);
void vectors_and_peeking(void);
void shutting_down(void);
void options(void);
void bad_arguments(void);
void mapped_buffers(void);
void datagrams(void);
void polling_a_mix(void);
void selecting_a_mix(void);
void sets_of_interests(void);
void ending_a_wait(void);
void forking(void);
void edges(void);
void closing_on_a_stopped_reader(void);
void resetting(void);
void sharing_among_threads(void);
void closing_under_a_call(void);
void reusing_a_number(void);
