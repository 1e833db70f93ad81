/* How much private data each message takes, and what the event shows of it. */
#include "trace.h"

static void connect_with(enum rdma_port_space space, const char *address, int length)
{
	Id *listener = listening(space, address, PORT), *client = routed(space, address, PORT);
	if (CALL(rdma_connect(client, with_data(length))))
		CALL(rdma_connect(client, with_data(1)));
	event(listener);
}

CASE(data_request_empty) { connect_with(RDMA_PS_TCP, ipv4, 0); }
CASE(data_request_padded) { connect_with(RDMA_PS_TCP, ipv4, 40); }
CASE(data_request_full) { connect_with(RDMA_PS_TCP, ipv4, 56); }
CASE(data_request_excess) { connect_with(RDMA_PS_TCP, ipv4, 57); }
CASE(data_request_overflow) { connect_with(RDMA_PS_TCP, ipv4, 255); }
CASE(data_request_ipv6) { connect_with(RDMA_PS_TCP, ipv6, 56); }
CASE(data_request_ib_space) { connect_with(RDMA_PS_IB, ipv4, 57); }
CASE(data_sidr_request_padded) { connect_with(RDMA_PS_UDP, ipv4, 7); }
CASE(data_sidr_request_full) { connect_with(RDMA_PS_UDP, ipv4, 180); }
CASE(data_sidr_request_excess) { connect_with(RDMA_PS_UDP, ipv4, 181); }

static void accept_with(enum rdma_port_space space, int length)
{
	struct pair pair = requested(space);
	CALL(rdma_accept(pair.server, with_data(length)));
	event(pair.client);
	pending(pair.server);
}

CASE(data_reply_padded) { accept_with(RDMA_PS_TCP, 3); }
CASE(data_reply_full) { accept_with(RDMA_PS_TCP, 196); }
CASE(data_reply_excess_rejects) { accept_with(RDMA_PS_TCP, 197); }
CASE(data_sidr_reply_full) { accept_with(RDMA_PS_UDP, 136); }

CASE(data_sidr_reply_excess)
{
	struct pair pair = requested(RDMA_PS_UDP);
	CALL(rdma_accept(pair.server, with_data(137)));
	event(pair.client);
}

static void reject_with(enum rdma_port_space space, int length)
{
	struct pair pair = requested(space);
	if (CALL(rdma_reject(pair.server, pattern(), length)))
		CALL(rdma_reject(pair.server, pattern(), 1));
	event(pair.client);
}

CASE(data_reject_empty) { reject_with(RDMA_PS_TCP, 0); }
CASE(data_reject_full) { reject_with(RDMA_PS_TCP, 148); }
CASE(data_reject_excess) { reject_with(RDMA_PS_TCP, 149); }
CASE(data_sidr_reject_full) { reject_with(RDMA_PS_UDP, 136); }
CASE(data_sidr_reject_excess) { reject_with(RDMA_PS_UDP, 137); }

CASE(data_null_pointer_with_length)
{
	Id *listener = listening(RDMA_PS_TCP, ipv4, PORT), *client = routed(RDMA_PS_TCP, ipv4, PORT);
	CALL(rdma_connect(client, &(Param){ .private_data_len = 200 }));
	event(listener);
}
