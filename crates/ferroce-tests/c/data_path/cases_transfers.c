/* Operations that succeed. */
#include <arpa/inet.h>

#include "data_path.h"

/* Odd, so that nothing relies on alignment. */
enum { AT = 13, GUARD = 4096 };

static const uint32_t sizes[] = { 0, 1, 2, 3, 4, 63, 64, 65, 255, 256, 1023, 1024, 1025, 2048, 4095, 4096, 4097,
				  8192, 16385, 65535, 65536, 65537, 300000, MIB, 3 * MIB + 5 };

static void move_every_size(enum ibv_wr_opcode opcode, enum ibv_wc_opcode result)
{
	bool source = opcode == IBV_WR_RDMA_READ ? target : requester;
	connect_endpoints();
	for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
		uint32_t size = sizes[i];
		if (source)
			fill(AT, size + 8, i);
		if (target && opcode == IBV_WR_SEND)
			receive_into(piece(AT, size + GUARD));
		meet();
		if (requester) {
			post(opcode, piece(AT, size), AT);
			completed(self.sends, result);
		} else if (opcode == IBV_WR_SEND) {
			EQUAL(completed(self.receives, IBV_WC_RECV).byte_len, size);
		}
		meet();
		CHECK(holds(AT, size, i));
		CHECK(source || (is_blank(0, AT) && is_blank(AT + size, GUARD)));
		CHECK(is_empty(self.sends) && is_empty(self.receives));
	}
}

CASE(send_sizes) { move_every_size(IBV_WR_SEND, IBV_WC_SEND); }

/* The target waits in recv() meanwhile, and makes no verbs call. */
CASE(write_sizes) { move_every_size(IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE); }
CASE(read_sizes) { move_every_size(IBV_WR_RDMA_READ, IBV_WC_RDMA_READ); }

CASE(write_lands_its_last_byte_last)
{
	connect_endpoints();
	for (uint32_t size = 8; size <= 2 * MIB; size *= 8) {
		blank(0, size + 1);
		meet();
		if (requester) {
			fill(0, size, size);
			self.bytes[size] = 1;
			post(IBV_WR_RDMA_WRITE, piece(0, size + 1), 0);
			completed(self.sends, IBV_WC_RDMA_WRITE);
		} else {
			while (__atomic_load_n(&self.bytes[size], __ATOMIC_ACQUIRE) != 1)
				;
			CHECK(holds(0, size, size));
		}
	}
}

static void move_with_immediate(enum ibv_wr_opcode opcode, uint32_t size)
{
	bool is_send = opcode == IBV_WR_SEND_WITH_IMM;
	if (requester) {
		struct ibv_sge local = piece(0, size);
		struct ibv_send_wr request = work(opcode, &local, size > 0, 0);
		request.imm_data = htonl(0x01020304 + size);
		fill(0, size, opcode);
		EQUAL(try_post(request), 0);
		completed(self.sends, is_send ? IBV_WC_SEND : IBV_WC_RDMA_WRITE);
	} else {
		receive_into(piece(0, is_send ? size : 0));
		struct ibv_wc done = completed(self.receives, is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
		CHECK(done.wc_flags & IBV_WC_WITH_IMM);
		EQUAL(ntohl(done.imm_data), 0x01020304 + size);
		EQUAL(done.byte_len, size);
		CHECK(holds(0, size, opcode));
	}
	meet();
}

CASE(immediates)
{
	connect_endpoints();
	for (uint32_t size = 0; size < MIB; size = size * 20 + 10) {
		move_with_immediate(IBV_WR_SEND_WITH_IMM, size);
		move_with_immediate(IBV_WR_RDMA_WRITE_WITH_IMM, size);
	}
}

/* The receive comes late, so the data must have been copied when it was posted. */
CASE(inline_data_needs_no_key_and_is_copied)
{
	connect_endpoints();
	if (requester) {
		struct ibv_sge pieces[] = { piece(0, 28), piece(28, MAX_INLINE - 28) };
		struct ibv_send_wr request = work(IBV_WR_SEND, pieces, 2, 0);
		pieces[0].lkey = pieces[1].lkey = 0;
		request.send_flags |= IBV_SEND_INLINE;
		fill(0, MAX_INLINE, 0);
		EQUAL(try_post(request), 0);
		blank(0, MAX_INLINE);
		meet();
		completed(self.sends, IBV_WC_SEND);
	} else {
		meet();
		receive_into(piece(0, MAX_INLINE));
		EQUAL(completed(self.receives, IBV_WC_RECV).byte_len, MAX_INLINE);
		CHECK(holds(0, MAX_INLINE, 0));
	}
}

static void scatter_and_gather(uint32_t unit)
{
	struct ibv_sge gathered[] = { piece(2 * MIB, 1), piece(MIB, 3 * unit - 1), piece(0, unit) };
	struct ibv_sge scattered[] = { piece(MIB, unit + 1), piece(0, 2 * unit), piece(2 * MIB, 2 * unit) };
	blank(0, BUFFER);
	if (target)
		post_receive(scattered, 3, 0);
	meet();
	if (requester) {
		fill(2 * MIB, 1, 0);
		fill(MIB, 3 * unit - 1, 1);
		fill(0, unit, 3 * unit);
		EQUAL(try_post(work(IBV_WR_RDMA_WRITE, gathered, 3, 3 * MIB)), 0);
		EQUAL(try_post(work(IBV_WR_SEND, gathered, 3, 0)), 0);
		completed(self.sends, IBV_WC_RDMA_WRITE);
		completed(self.sends, IBV_WC_SEND);
		blank(0, BUFFER);
		scattered[2].length = unit - 1;
		EQUAL(try_post(work(IBV_WR_RDMA_READ, scattered, 3, 3 * MIB)), 0);
		completed(self.sends, IBV_WC_RDMA_READ);
	} else {
		EQUAL(completed(self.receives, IBV_WC_RECV).byte_len, 4 * unit);
		CHECK(holds(3 * MIB, 4 * unit, 0));
	}
	CHECK(holds(MIB, unit + 1, 0) && is_blank(MIB + unit + 1, GUARD));
	CHECK(holds(0, 2 * unit, unit + 1) && is_blank(2 * unit, GUARD));
	CHECK(holds(2 * MIB, unit - 1, 3 * unit + 1) && is_blank(2 * MIB + unit - 1, GUARD));
	meet();
}

CASE(scatter_gather)
{
	connect_endpoints();
	scatter_and_gather(10);
	scatter_and_gather(1500);
	scatter_and_gather(100001);
}

static uint64_t atomic(enum ibv_wr_opcode opcode, uint64_t compare_or_add, uint64_t replacement)
{
	bool adds = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
	struct ibv_sge local = piece(0, 8);
	struct ibv_send_wr request = work(opcode, &local, 1, 64);
	request.wr.atomic.compare_add = compare_or_add;
	request.wr.atomic.swap = replacement;
	EQUAL(try_post(request), 0);
	completed(self.sends, adds ? IBV_WC_FETCH_ADD : IBV_WC_COMP_SWAP);
	return *(uint64_t *)self.bytes;
}

CASE(atomics)
{
	uint64_t *word = (uint64_t *)(self.bytes + 64);
	*word = 0x1ffffffff;
	connect_endpoints();
	if (requester) {
		EQUAL(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0), 0x1ffffffff);
		EQUAL(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 5, 6), 0x200000001);
		EQUAL(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0x200000001, 0x0102030405060708), 0x200000001);
		for (int i = 0; i < 200; i++)
			EQUAL(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, -1, 0), 0x0102030405060708 - i);
	}
	meet();
	if (target) {
		EQUAL(*word, 0x0102030405060708 - 200);
		CHECK(is_blank(0, 64) && is_blank(72, GUARD));
	}
}

/* More reads than may be outstanding, each behind the write whose bytes it must see. */
CASE(mixed_operations_keep_their_order)
{
	enum { ROUNDS = DEPTH / 2 - 1, SLOT = 40000 };
	connect_endpoints();
	if (target) {
		receive_into(piece(0, 0));
		completed(self.receives, IBV_WC_RECV);
		for (int i = 0; i < ROUNDS; i++)
			CHECK(holds(i * SLOT, i % 2 ? SLOT : 100, i * SLOT));
		return;
	}
	fill(0, ROUNDS * SLOT, 0);
	for (int i = 0; i < ROUNDS; i++) {
		struct ibv_sge out = piece(i * SLOT, i % 2 ? SLOT : 100), in = piece(2 * MIB + i * SLOT, out.length);
		struct ibv_send_wr write = work(IBV_WR_RDMA_WRITE, &out, 1, i * SLOT);
		struct ibv_send_wr read = work(IBV_WR_RDMA_READ, &in, 1, i * SLOT);
		write.send_flags = 0;
		write.next = &read;
		read.wr_id = i;
		EQUAL(try_post(write), 0);
	}
	post(IBV_WR_SEND, piece(0, 0), 0);
	for (int i = 0; i < ROUNDS; i++) {
		EQUAL(completed(self.sends, IBV_WC_RDMA_READ).wr_id, i);
		CHECK(holds(2 * MIB + i * SLOT, i % 2 ? SLOT : 100, i * SLOT));
	}
	completed(self.sends, IBV_WC_SEND);
}

CASE(fence_waits_for_a_read)
{
	enum { SIZE = 200000 };
	if (target)
		fill(0, SIZE, 7);
	connect_endpoints();
	if (requester) {
		struct ibv_sge local = piece(0, SIZE);
		struct ibv_send_wr write = work(IBV_WR_RDMA_WRITE, &local, 1, MIB);
		write.send_flags |= IBV_SEND_FENCE;
		post(IBV_WR_RDMA_READ, local, 0);
		EQUAL(try_post(write), 0);
		completed(self.sends, IBV_WC_RDMA_READ);
		completed(self.sends, IBV_WC_RDMA_WRITE);
	}
	meet();
	CHECK(requester || holds(MIB, SIZE, 7));
}

CASE(both_directions_at_once)
{
	enum { COUNT = 16, SIZE = 100000 };
	connect_endpoints();
	fill(0, COUNT * SIZE, target);
	for (int i = 0; i < COUNT; i++)
		receive_into(piece(2 * MIB + i * SIZE, SIZE));
	meet();
	for (int i = 0; i < COUNT; i++)
		post(IBV_WR_SEND, piece(i * SIZE, SIZE), 0);
	for (int i = 0; i < COUNT; i++) {
		completed(self.sends, IBV_WC_SEND);
		completed(self.receives, IBV_WC_RECV);
	}
	CHECK(holds(2 * MIB, COUNT * SIZE, requester));
}

CASE(late_receive_gets_the_message_once)
{
	connect_endpoints();
	if (requester) {
		fill(0, 5000, 0);
		post(IBV_WR_SEND, piece(0, 5000), 0);
		usleep(100 * 1000);
		CHECK(is_empty(self.sends));
		meet();
		completed(self.sends, IBV_WC_SEND);
	} else {
		meet();
		receive_into(piece(0, 5000));
		receive_into(piece(MIB, 5000));
		completed(self.receives, IBV_WC_RECV);
		usleep(50 * 1000);
		CHECK(holds(0, 5000, 0) && is_blank(MIB, 5000) && is_empty(self.receives));
	}
}
