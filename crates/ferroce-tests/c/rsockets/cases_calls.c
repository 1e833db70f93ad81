#include "cases.h"

void connecting_without_blocking(void)
{
	struct sockaddr_in address, peer, own;
	socklen_t length = sizeof peer;
	int listener = bound(SOCK_STREAM, &address), server;
	int client = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	char byte;

	CHECK(rconnect(client, NAME(address)) == -1);
	if (errno != ECONNREFUSED)
		CHECK(errno == EINPROGRESS);
	CHECK(await(client, POLLOUT) & POLLERR);
	CHECK(option(client, SOL_SOCKET, SO_ERROR) == ECONNREFUSED);
	CHECK(option(client, SOL_SOCKET, SO_ERROR) == 0 && rclose(client) == 0);

	CHECK(rlisten(listener, 1) == 0 && rfcntl(listener, F_SETFL, O_NONBLOCK) == 0);
	CHECK(rfcntl(listener, F_GETFL) == O_NONBLOCK);
	FAILS(raccept(listener, NULL, NULL), EAGAIN);
	client = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	CHECK(rconnect(client, NAME(address)) == 0 || errno == EINPROGRESS);
	CHECK(await(listener, POLLIN) == POLLIN && await(client, POLLOUT) == POLLOUT);
	CHECK(option(client, SOL_SOCKET, SO_ERROR) == 0);
	CHECK((server = raccept(listener, (struct sockaddr *)&peer, &length)) >= 0);
	CHECK(rgetsockname(client, (struct sockaddr *)&own, &length) == 0);
	CHECK(memcmp(&own, &peer, sizeof own) == 0 && rfcntl(server, F_GETFL) == 0);
	FAILS(rrecv(client, &byte, 1, 0), EAGAIN);
	close_pair((struct pair){ server, client });
	CHECK(rclose(listener) == 0);
}

void vectors_and_peeking(void)
{
	static char large[50000], back[sizeof large];
	struct pair pair = connected();
	char head[3], tail[3];
	struct iovec out[] = { { "ab", 2 }, { NULL, 0 }, { "c", 1 }, { large, sizeof large }, { "xyz", 3 } };
	struct iovec in[] = { { head, 3 }, { NULL, 0 }, { back, sizeof back }, { tail, 3 } };
	struct msghdr message = { .msg_iov = in, .msg_iovlen = 4 };
	long total = sizeof large + 6;

	for (size_t index = 0; index < sizeof large; index++)
		large[index] = index % 251;
	CHECK(rwritev(pair.client, out, 5) == total);
	CHECK(rrecvmsg(pair.server, &message, MSG_PEEK | MSG_WAITALL) == total);
	CHECK(memcmp(tail, "xyz", 3) == 0);
	memset(back, 0, sizeof back);
	CHECK(rreadv(pair.server, in, 4) == total);
	CHECK(memcmp(head, "abc", 3) == 0 && memcmp(back, large, sizeof large) == 0);
	FAILS(rrecv(pair.server, head, 1, MSG_DONTWAIT), EAGAIN);

	while (rsend(pair.client, large, sizeof large, MSG_DONTWAIT) > 0)
		;
	CHECK(errno == EAGAIN);
	close_pair(pair);
}

void shutting_down(void)
{
	struct pair pair = connected();
	char text[8];

	CHECK(rwrite(pair.client, "ask", 3) == 3 && rshutdown(pair.client, SHUT_WR) == 0);
	FAILS(rwrite(pair.client, "x", 1), EPIPE);
	CHECK(await(pair.server, POLLRDHUP) == POLLRDHUP);
	CHECK(rrecv(pair.server, text, 8, MSG_WAITALL) == 3 && rread(pair.server, text, 8) == 0);
	CHECK(rwrite(pair.server, "reply", 5) == 5 && rclose(pair.server) == 0);
	CHECK(await(pair.client, POLLIN) == POLLIN && rread(pair.client, text, 8) == 5);
	CHECK(await(pair.client, POLLIN) == (POLLIN | POLLHUP) && rread(pair.client, text, 8) == 0);
	CHECK(rclose(pair.client) == 0);
}

void options(void)
{
	struct sockaddr_in address;
	int listener = bound(SOCK_STREAM, &address), socket = rsocket(AF_INET, SOCK_STREAM, 0), one = 1;
	struct timeval moment = { .tv_usec = 10000 };
	struct ibv_path_data path;
	socklen_t length = sizeof path;
	struct pair pair = connected();

	CHECK(option(socket, SOL_SOCKET, SO_RCVBUF) == 128 << 10);
	set_option(socket, SOL_SOCKET, SO_RCVBUF, 5000);
	set_option(socket, SOL_RDMA, RDMA_SQSIZE, 20);
	set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
	CHECK(rgetsockopt(pair.client, SOL_RDMA, RDMA_ROUTE, &path, &length) == 0);
	CHECK(length == sizeof path && rsetsockopt(socket, SOL_RDMA, RDMA_ROUTE, &path, length) == 0);
	CHECK(rlisten(listener, 1) == 0 && rconnect(socket, NAME(address)) == 0);
	CHECK(option(socket, SOL_SOCKET, SO_RCVBUF) == 10000);
	CHECK(option(socket, SOL_RDMA, RDMA_SQSIZE) == 20);
	CHECK(option(socket, IPPROTO_TCP, TCP_NODELAY) == 1);
	FAILS(rsetsockopt(socket, SOL_RDMA, RDMA_SQSIZE, &one, sizeof one), EINVAL);
	FAILS(rsetsockopt(socket, SOL_SOCKET, SO_MARK, &one, sizeof one), EOPNOTSUPP);
	FAILS(rsetsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &one, 1), EINVAL);
	CHECK(rsetsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &moment, sizeof moment) == 0);
	FAILS(rread(socket, &one, 1), EAGAIN);
	CHECK(rclose(socket) == 0 && rclose(listener) == 0);
	close_pair(pair);
}

void bad_arguments(void)
{
	struct sockaddr_in address;
	int socket = bound(SOCK_STREAM, &address), other = rsocket(AF_INET, SOCK_STREAM, 0);
	char byte = 0;

	FAILS(rsocket(AF_UNIX, SOCK_STREAM, 0), EOPNOTSUPP);
	FAILS(rsocket(AF_INET, SOCK_STREAM, IPPROTO_UDP), EOPNOTSUPP);
	FAILS(rbind(other, NAME(address)), EADDRINUSE);
	FAILS(rbind(other, (struct sockaddr *)&address, 3), EINVAL);
	FAILS(rconnect(other, NULL, sizeof address), EFAULT);
	FAILS(rwrite(socket, &byte, 1), ENOTCONN);
	FAILS(rwrite(socket, NULL, 1), EFAULT);
	FAILS(rwritev(socket, &(struct iovec){ 0 }, -1), EINVAL);
	FAILS(raccept(socket, NULL, NULL), EINVAL);
	FAILS(rshutdown(socket, 7), EINVAL);
	FAILS(rread(STDIN_FILENO, &byte, 1), EBADF);
	FAILS(rread(-1, &byte, 1), EBADF);
	close_pair((struct pair){ socket, other });
	FAILS(rclose(socket), EBADF);
}

/* Mappings take effect with the next data. */
static void pass_byte(int from, int to)
{
	char byte = 0;

	CHECK(rwrite(from, &byte, 1) == 1 && rread(to, &byte, 1) == 1);
}

void mapped_buffers(void)
{
	struct pair pair = connected();
	char first[4] = "", second[4] = "", third[4];

	CHECK(riomap(pair.server, first, 4, PROT_WRITE, 0, 100) == 100);
	CHECK(riomap(pair.server, second, 4, PROT_WRITE, 0, 104) == 104);
	FAILS(riomap(pair.server, third, 4, PROT_WRITE, 0, -1), ENOMEM);
	CHECK(riomap(pair.server, third, 4, PROT_NONE, 0, -1) == (off_t)third);
	pass_byte(pair.server, pair.client);
	CHECK(riowrite(pair.client, "abcdefgh", 8, 102, 0) == 6);
	CHECK(riowrite(pair.client, "a", 1, (off_t)third, 0) == 0);
	pass_byte(pair.client, pair.server);
	CHECK(memcmp(first, "\0\0ab", 4) == 0 && memcmp(second, "cdef", 4) == 0);

	CHECK(riounmap(pair.server, third, 4) == 0);
	FAILS(riounmap(pair.server, third, 4), EINVAL);
	/* More changes than there are credits. */
	for (int round = 0; round < 500; round++) {
		CHECK(riounmap(pair.server, first, 4) == 0);
		CHECK(riomap(pair.server, first, 4, PROT_WRITE, 0, 1000 + round) == 1000 + round);
		pass_byte(pair.server, pair.client);
	}
	CHECK(riowrite(pair.client, "a", 1, 100, 0) == 0 && riowrite(pair.client, "z", 1, 1499, 0) == 1);
	pass_byte(pair.client, pair.server);
	CHECK(first[0] == 'z');
	close_pair(pair);
}

void datagrams(void)
{
	static char large[3000];
	struct sockaddr_in address, source;
	struct pair pair = { bound(SOCK_DGRAM, &address), rsocket(AF_INET, SOCK_DGRAM, 0) };
	char text[4];
	struct iovec out[] = { { "abc", 3 }, { "def", 3 } }, in = { text, 4 };
	struct msghdr sent = { .msg_name = &address, .msg_namelen = sizeof address, .msg_iov = out, .msg_iovlen = 2 };
	struct msghdr got = { .msg_name = &source, .msg_namelen = sizeof source, .msg_iov = &in, .msg_iovlen = 1 };

	FAILS(rsend(pair.client, "x", 1, 0), EDESTADDRREQ);
	FAILS(rsendto(pair.client, large, sizeof large, 0, NAME(address)), EMSGSIZE);
	FAILS(rlisten(pair.server, 1), EOPNOTSUPP);
	CHECK(option(pair.server, SOL_SOCKET, SO_TYPE) == SOCK_DGRAM);
	for (int round = 0; round < 300; round++) {
		CHECK(rsendmsg(pair.client, &sent, 0) == 6 && await(pair.server, POLLIN) == POLLIN);
		CHECK(rrecv(pair.server, text, 1, MSG_PEEK | MSG_TRUNC) == 6);
		CHECK(rrecvmsg(pair.server, &got, 0) == 4 && got.msg_flags == MSG_TRUNC);
		CHECK(memcmp(text, "abcd", 4) == 0);
		CHECK(rsendto(pair.server, "", 0, 0, NAME(source)) == 0 && rread(pair.client, text, 4) == 0);
	}
	close_pair(pair);
}
