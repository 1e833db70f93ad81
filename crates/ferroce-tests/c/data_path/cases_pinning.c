/* The target maps, allocates, registers and forks at random while the requester's traffic arrives,
 * and checks every byte against a model: mappings and regions are lists of page frames.
 *
 * PINNING_SEED and PINNING_STEPS choose another run.
 */
#include <sys/mman.h>
#include <sys/wait.h>

#include "data_path.h"

enum { PAGE = 4096, SLOTS = 96, AREAS = 3, REGIONS = 5, LONGEST = 40, HEADER = 16, RW = PROT_READ | PROT_WRITE };

struct frame { int users; uint8_t bytes[PAGE]; };
struct slot { struct frame *frame; int rights; bool shared; };

/* Area 0 is changed with mapping calls. Each other one is the end of a block so large that it has
 * a mapping of its own. */
static struct area { uint8_t *start; struct slot slots[SLOTS]; } areas[AREAS];
static struct pinned { struct ibv_mr *mr; struct slot slots[LONGEST]; } regions[REGIONS];

struct order { enum ibv_wr_opcode opcode; struct remote place; uint32_t length, salt; };

static uint64_t state;

static uint32_t below(uint32_t limit)
{
	state = state * 6364136223846793005u + 1442695040888963407u;
	return (state >> 33) % limit;
}

static void put(struct slot *slot, struct slot new)
{
	if (new.frame)
		new.frame->users++;
	if (slot->frame && !--slot->frame->users)
		free(slot->frame);
	*slot = new;
}

static void renew(struct slot *slot, int rights, bool shared)
{
	put(slot, (struct slot){ calloc(1, sizeof(struct frame)), rights, shared });
}

static void clear(struct slot *slots, int count)
{
	while (count--)
		put(slots++, (struct slot){ 0 });
}

static bool all_have(const struct slot *slots, int count, int rights)
{
	while (count && slots->frame && (slots->rights & rights) == rights)
		count--, slots++;
	return !count;
}

static void change_mappings(void)
{
	int count = 1 + below(below(2) ? 4 : LONGEST), first = below(SLOTS - count + 1), choice = below(8);
	int rights = (int[]){ PROT_NONE, PROT_READ, RW, RW }[below(4)], to = below(SLOTS - count + 1);
	uint8_t *start = areas[0].start + first * PAGE;
	struct slot *slots = areas[0].slots + first;
	bool shared = !below(4);
	if (choice == 0) {
		EQUAL(munmap(start, count * PAGE), 0);
		clear(slots, count);
	} else if (choice == 1 || !all_have(slots, count, PROT_NONE)) {
		int kind = MAP_FIXED | MAP_ANONYMOUS | (shared ? MAP_SHARED : MAP_PRIVATE);
		CHECK(mmap(start, count * PAGE, RW, kind, -1, 0) == start);
		for (int i = 0; i < count; i++)
			renew(slots + i, RW, shared);
	} else if (choice == 2) {
		EQUAL(madvise(start, count * PAGE, MADV_DONTNEED), 0);
		for (int i = 0; i < count; i++)
			if (!slots[i].shared)
				renew(slots + i, slots[i].rights, false);
	} else if (choice == 3 && abs(to - first) >= count) {
		/* One call cannot move several mappings. */
		for (int i = 0; i < count; i++) {
			uint8_t *place = areas[0].start + (to + i) * PAGE;
			CHECK(mremap(start + i * PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, place) == place);
			put(areas[0].slots + to + i, slots[i]);
		}
		clear(slots, count);
	} else {
		EQUAL(mprotect(start, count * PAGE, rights), 0);
		for (int i = 0; i < count; i++)
			slots[i].rights = rights;
	}
}

static void change_block(void)
{
	struct area *area = areas + 1 + below(AREAS - 1);
	enum { LEAD = 128 * MIB - HEADER };
	uint8_t *block = area->start ? area->start - LEAD : NULL;
	int count = block && below(2) ? 0 : 1 + below(SLOTS);
	/* Less than the whole pages, for the allocator's rounding. */
	block = count ? realloc(block, LEAD + count * PAGE - 4 * HEADER) : (free(block), NULL);
	area->start = block ? block + LEAD : NULL;
	EQUAL((uintptr_t)area->start % PAGE, 0);
	clear(area->slots + count, SLOTS - count);
	for (int i = 0; i < count; i++)
		if (!area->slots[i].frame)
			renew(area->slots + i, RW, false);
}

static void reregister(struct pinned *region)
{
	struct area *area = areas + (below(2) ? 0 : below(AREAS));
	int count = 1 + below(below(2) ? 6 : LONGEST), first = below(SLOTS - count + 1);
	size_t lead = below(PAGE / 2), length = count * PAGE - lead - below(PAGE / 2);
	bool allowed = all_have(area->slots + first, count, RW);
	if (!allowed && area != areas)
		return;
	struct ibv_mr *mr = ibv_reg_mr(self.domain, area->start + first * PAGE + lead, length, ALL_RIGHTS);
	EQUAL(mr ? 0 : errno, allowed ? 0 : EFAULT);
	if (!mr)
		return;
	CHECK(!region->mr || !ibv_dereg_mr(region->mr));
	region->mr = mr;
	for (int i = 0; i < LONGEST; i++)
		put(region->slots + i, i < count ? area->slots[first + i] : (struct slot){ 0 });
}

/* Compares what the program sees with the model, and then writes to some of it. */
static void inspect(bool is_child)
{
	for (struct area *area = areas; area < areas + AREAS; area++) {
		for (int i = 0; i < SLOTS; i++) {
			struct slot *slot = area->slots + i;
			uint8_t *page = area->start + i * PAGE;
			int at = below(PAGE / 2);
			if (slot->rights & PROT_READ)
				EQUAL(memcmp(page, slot->frame->bytes, PAGE), 0);
			if (slot->rights == RW && !(is_child && slot->shared))
				page[at] = slot->frame->bytes[at] = below(256);
		}
	}
}

static void visit_child(void)
{
	int status;
	pid_t child = fork();
	if (!child) {
		inspect(true);
		change_block();
		EQUAL(munmap(areas[0].start, SLOTS * PAGE), 0);
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && !status);
}

/* Has the requester read or write part of a region, while the mappings change. */
static void step(void)
{
	struct pinned *region = regions + below(REGIONS);
	if (!region->mr || !below(4))
		reregister(region);
	if (!region->mr)
		return change_mappings();
	uint32_t offset = below(2) ? below(region->mr->length) : 0, rest = region->mr->length - offset;
	struct order answer, order = {
		below(2) ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, { (uintptr_t)region->mr->addr + offset, region->mr->rkey },
		below(2) ? rest : 1 + below(rest), below(1 << 30),
	};
	swap(&order, &answer, sizeof order);
	for (int changes = below(4); changes; changes--)
		below(4) ? change_mappings() : change_block();

	fill(0, order.length, order.salt);
	size_t position = (uintptr_t)region->mr->addr % PAGE + offset;
	uint32_t sum = 0, theirs;
	for (size_t i = 0; i < order.length; i++, position++) {
		uint8_t *byte = region->slots[position / PAGE].frame->bytes + position % PAGE;
		if (order.opcode == IBV_WR_RDMA_WRITE)
			*byte = self.bytes[i];
		sum = sum * 31 + *byte;
	}
	swap(&sum, &theirs, sizeof sum);
	EQUAL(theirs, sum);
	inspect(false);
	if (!below(32))
		visit_child();
}

static void obey(void)
{
	for (struct order none = { 0 }, order; swap(&none, &order, sizeof order), order.length;) {
		uint32_t sum = 0;
		self.peer = order.place;
		fill(0, order.length, order.salt);
		post(order.opcode, piece(0, order.length), 0);
		EQUAL(next_completion(self.sends).status, IBV_WC_SUCCESS);
		for (size_t i = 0; i < order.length; i++)
			sum = sum * 31 + self.bytes[i];
		swap(&sum, &(uint32_t){ 0 }, sizeof sum);
	}
}

static long setting(const char *name, long usual)
{
	return getenv(name) ? atol(getenv(name)) : usual;
}

CASE(pinning_follows_its_model)
{
	connect_endpoints();
	if (requester)
		return obey();
	state = setting("PINNING_SEED", 1);
	/* Far from where the kernel puts mappings, which would fill the holes. */
	areas[0].start = (uint8_t *)((uintptr_t)&(int){ 0 } / 2 / PAGE * PAGE);
	for (long steps = setting("PINNING_STEPS", 200); steps; steps--)
		step();
	swap(&(struct order){ 0 }, &(struct order){ 0 }, sizeof(struct order));
	for (int i = 0; i < REGIONS; i++)
		CHECK(!regions[i].mr || !ibv_dereg_mr(regions[i].mr));
}
