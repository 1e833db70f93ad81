/* A region keeps the pages that it was registered with, whatever becomes of the program's mappings.
 * The "glibc_" cases depend on what that allocator does.
 */
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "data_path.h"

/* Large enough to be lent. */
enum { PAGE = 4096, SIZE = 64 * PAGE, OLD = 1, LATE = 2, OTHER = 3, RW = PROT_READ | PROT_WRITE };

static struct ibv_mr *region;

static uint8_t *map(void *place, size_t size, int kind)
{
	uint8_t *pages = mmap(place, size, RW, kind | MAP_ANONYMOUS | (place ? MAP_FIXED : 0), -1, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

static bool is_all(const uint8_t *bytes, size_t size, uint8_t value)
{
	return bytes[0] == value && !memcmp(bytes, bytes + 1, size - 1);
}

static uint8_t *enrol(uint8_t *bytes)
{
	CHECK(region = ibv_reg_mr(self.domain, memset(bytes, OLD, SIZE), SIZE, ALL_RIGHTS));
	return bytes;
}

static void transfer(enum ibv_wr_opcode opcode, uint32_t length, uint64_t offset)
{
	post(opcode, piece(offset, length), offset);
	EQUAL(next_completion(self.sends).status, IBV_WC_SUCCESS);
}

/* The requester finds OLD in the target's region, and leaves LATE there. */
static void come_late(void)
{
	connect_endpoints();
	offer(target ? region : self.region);
	if (requester) {
		transfer(IBV_WR_RDMA_READ, SIZE, 0);
		CHECK(is_all(self.bytes, SIZE, OLD));
		transfer(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, PAGE);
		transfer(IBV_WR_RDMA_READ, 8, PAGE);
		EQUAL(self.bytes[PAGE], OLD + 1);
		memset(self.bytes, LATE, SIZE);
		transfer(IBV_WR_RDMA_WRITE, SIZE - 5000, 0);
		transfer(IBV_WR_RDMA_WRITE, 5000, SIZE - 5000);
		blank(0, SIZE);
		transfer(IBV_WR_RDMA_READ, SIZE, 0);
		CHECK(is_all(self.bytes, SIZE, LATE));
	}
	meet();
	if (target)
		EQUAL(ibv_dereg_mr(region), 0);
}

/* The target runs `prepare`, which gives an address. Afterwards that must show `expected`. */
#define LATE_CASE(name, expected) \
	static uint8_t *prepare_##name(void); \
	CASE(name) \
	{ \
		uint8_t *seen = target ? prepare_##name() : NULL; \
		come_late(); \
		CHECK(!seen || (!mprotect(seen - (uintptr_t)seen % PAGE, SIZE, RW) && is_all(seen, SIZE, expected))); \
	} \
	static uint8_t *prepare_##name(void)

LATE_CASE(pages_unmapped, OTHER)
{
	uint8_t *pages = enrol(map(NULL, SIZE, MAP_PRIVATE));
	EQUAL(munmap(pages + SIZE - 2 * PAGE, PAGE), 0);
	EQUAL(munmap(pages, SIZE), 0);
	return memset(map(pages, SIZE, MAP_PRIVATE), OTHER, SIZE);
}

LATE_CASE(pages_partly_unmapped, OTHER)
{
	EQUAL(munmap(enrol(map(NULL, SIZE, MAP_PRIVATE)) + PAGE, 3 * PAGE), 0);
	return NULL;
}

LATE_CASE(pages_mapped_over, OTHER)
{
	return memset(map(enrol(map(NULL, SIZE, MAP_PRIVATE)), SIZE, MAP_SHARED), OTHER, SIZE);
}

LATE_CASE(pages_survive_calls_that_fail, LATE)
{
	uint8_t *pages = enrol(map(NULL, SIZE, MAP_PRIVATE));
	CHECK(mmap(pages, SIZE, RW, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EBADF);
	CHECK(munmap(pages + 1, SIZE) && errno == EINVAL);
	CHECK(madvise(pages, SIZE, MADV_REMOVE) && errno == EINVAL);
	CHECK(mremap(pages, SIZE, PAGE, 0x100) == MAP_FAILED && errno == EINVAL);
	return pages;
}

LATE_CASE(pages_emptied, 0)
{
	uint8_t *pages = enrol(map(NULL, SIZE, MAP_PRIVATE));
	EQUAL(madvise(pages, SIZE, MADV_DONTNEED), 0);
	return pages;
}

LATE_CASE(pages_freed_lazily, LATE)
{
	uint8_t *pages = enrol(map(NULL, SIZE, MAP_PRIVATE));
	EQUAL(madvise(pages, SIZE, MADV_FREE), 0);
	EQUAL(madvise(pages, SIZE, MADV_PAGEOUT), 0);
	return pages;
}

LATE_CASE(pages_punched_out, 0)
{
	uint8_t *pages = enrol(map(NULL, SIZE, MAP_SHARED));
	EQUAL(madvise(pages, SIZE, MADV_REMOVE), 0);
	return pages;
}

LATE_CASE(pages_moved, LATE)
{
	uint8_t *pages = enrol(map(NULL, SIZE, MAP_PRIVATE)), *place = map(NULL, 2 * SIZE, MAP_PRIVATE);
	CHECK(mremap(pages, SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, place) == place);
	return place;
}

LATE_CASE(pages_protected, LATE)
{
	uint8_t *pages = enrol(map(NULL, SIZE, MAP_PRIVATE));
	EQUAL(mprotect(pages, SIZE, PROT_READ), 0);
	EQUAL(mprotect(pages, SIZE / 2, PROT_NONE), 0);
	return pages;
}

LATE_CASE(pages_shared_and_protected, LATE)
{
	uint8_t *pages = enrol(map(NULL, SIZE, MAP_SHARED));
	EQUAL(mprotect(pages, SIZE, PROT_NONE), 0);
	return pages;
}

LATE_CASE(pages_detached, LATE)
{
	int segment = shmget(IPC_PRIVATE, SIZE, 0600);
	uint8_t *first = shmat(segment, NULL, 0), *second = shmat(segment, NULL, 0);
	EQUAL(shmctl(segment, IPC_RMID, NULL), 0);
	EQUAL(shmdt(enrol(first)), 0);
	return second;
}

/* What else the allocator does with the pages is its own affair. */
LATE_CASE(pages_freed_whole, OTHER)
{
	uint8_t *block = malloc(64 * MIB);
	enrol(block + 32 * MIB);
	free(block);
	return NULL;
}

LATE_CASE(glibc_block_freed, OTHER)
{
	free(enrol(malloc(64 * MIB)));
	return memset(malloc(64 * MIB), OTHER, SIZE);
}

LATE_CASE(glibc_block_grown, LATE)
{
	return realloc(enrol(malloc(64 * MIB)), 256 * MIB);
}

LATE_CASE(glibc_block_shrunk, OTHER)
{
	uint8_t *block = malloc(64 * MIB);
	enrol(block + MIB);
	free(realloc(block, MIB + SIZE / 2));
	return NULL;
}

LATE_CASE(glibc_break_lowered, OTHER)
{
	uint8_t *start = sbrk(3 * SIZE);
	CHECK(start != (void *)-1);
	/* Registering may make the allocator move the break too. */
	uint8_t *bytes = enrol(start + SIZE);
	CHECK(sbrk(0) == start + 3 * SIZE && !brk(start) && sbrk(3 * SIZE) == start);
	return memset(bytes, OTHER, SIZE);
}

enum { HEAP_BLOCK = 16 * MIB };

/* Frees a registered block so that the heap shrinks: at once, or when the block above follows. */
static void *shrink_heap(void *has_neighbour)
{
	CHECK(mallopt(M_MMAP_THRESHOLD, 2 * HEAP_BLOCK) && mallopt(M_TRIM_THRESHOLD, MIB));
	void *volatile room_for_small_blocks = malloc(MIB);
	uint8_t *block = malloc(HEAP_BLOCK), resident = 0;
	void *volatile above = has_neighbour ? malloc(HEAP_BLOCK) : NULL;
	free(room_for_small_blocks);
	volatile uintptr_t address = (uintptr_t)enrol(block + HEAP_BLOCK - SIZE);
	free(block);
	free(above);
	mincore((void *)(address / PAGE * PAGE), PAGE, &resident);
	EQUAL(resident & 1, 0);
	block = memset(malloc(HEAP_BLOCK), OTHER, HEAP_BLOCK);
	CHECK(mallopt(M_MMAP_THRESHOLD, 128 << 10));
	return block + HEAP_BLOCK - SIZE;
}

LATE_CASE(glibc_heap_shrunk, OTHER) { return shrink_heap(NULL); }
LATE_CASE(glibc_heap_shrunk_later, OTHER) { return shrink_heap(&region); }

LATE_CASE(glibc_heap_of_a_thread_shrunk, OTHER)
{
	pthread_t thread;
	void *seen;
	CHECK(!pthread_create(&thread, NULL, shrink_heap, NULL) && !pthread_join(thread, &seen));
	return seen;
}

/* No page has gone, so a registration cache may go on using the region. */
LATE_CASE(glibc_block_reused, LATE)
{
	CHECK(mallopt(M_MMAP_THRESHOLD, 2 * HEAP_BLOCK) && mallopt(M_TRIM_THRESHOLD, 4 * HEAP_BLOCK));
	void *volatile room_for_small_blocks = malloc(MIB);
	uint8_t *block = malloc(HEAP_BLOCK);
	free(room_for_small_blocks);
	volatile uintptr_t address = (uintptr_t)enrol(block + HEAP_BLOCK / 2);
	free(block);
	CHECK(address - (uintptr_t)malloc(HEAP_BLOCK) < HEAP_BLOCK - SIZE);
	CHECK(mallopt(M_MMAP_THRESHOLD, 128 << 10));
	return (uint8_t *)address;
}

/* The send waits for its receive while its source goes, in part and then whole. */
CASE(pages_of_a_send_in_flight)
{
	connect_endpoints();
	for (size_t gone = PAGE; gone <= SIZE; gone *= 64) {
		if (requester) {
			uint8_t *pages = enrol(map(NULL, SIZE, MAP_PRIVATE));
			post(IBV_WR_SEND, (struct ibv_sge){ (uintptr_t)pages, SIZE, region->lkey }, 0);
			memset(map(pages, gone, MAP_PRIVATE), OTHER, gone);
		}
		meet();
		if (requester) {
			completed(self.sends, IBV_WC_SEND);
			EQUAL(ibv_dereg_mr(region), 0);
		} else {
			blank(0, SIZE);
			receive_into(piece(0, SIZE));
			completed(self.receives, IBV_WC_RECV);
			CHECK(is_all(self.bytes, SIZE, OLD));
		}
	}
}

CASE(pages_are_all_checked_and_faulted_in)
{
	uint8_t *pages = map(NULL, SIZE, MAP_PRIVATE), resident[SIZE / PAGE];
	CHECK(region = ibv_reg_mr(self.domain, pages, SIZE, ALL_RIGHTS));
	CHECK(!mincore(pages, SIZE, resident) && is_all(resident, sizeof resident, 1));
	EQUAL(ibv_dereg_mr(region), 0);
	EQUAL(mprotect(pages + PAGE, PAGE, PROT_READ), 0);
	CHECK(!ibv_reg_mr(self.domain, pages, SIZE, ALL_RIGHTS) && errno == EFAULT);
	EQUAL(mprotect(pages + PAGE, PAGE, PROT_NONE), 0);
	CHECK(!ibv_reg_mr(self.domain, pages, SIZE, IBV_ACCESS_REMOTE_READ) && errno == EFAULT);
}

SPECIFIED_CASE(pages_on_demand_stay_lazy)
{
	uint8_t *pages = map(NULL, SIZE, MAP_PRIVATE), resident[SIZE / PAGE];
	CHECK(region = ibv_reg_mr(self.domain, pages, SIZE, ALL_RIGHTS | IBV_ACCESS_ON_DEMAND));
	CHECK(!mincore(pages, SIZE, resident) && is_all(resident, sizeof resident, 0));
	EQUAL(ibv_dereg_mr(region), 0);
}
