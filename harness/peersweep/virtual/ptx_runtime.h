// What translated PTX runs on: checked memory, and the loops over a grid. ptx.py mirrors the two structs.

#include <setjmp.h>
#include <stdint.h>
#include <string.h>

typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef unsigned __int128 u128;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;

enum { NONE, ZEROS, BITFLIP };
enum { READ, WRITE };
enum { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716 };

typedef struct {
    u64 address, size;
    char* host;
    int damage[2];
    u64 bytes[2];
} Region;

typedef struct {
    u32 grid[3], block[3];
    const char* parameters;
    Region** regions;
    u64 region_count;
    u64 bad_address;
} Launch;

typedef struct {
    u64 words, next_flip;
} Wear;

typedef struct {
    Launch* launch;
    u32 ctaid[3], tid[3], nctaid[3], ntid[3];
    u64 timer;
    u64 region;       // the one last accessed
    Wear (*wear)[2];  // of each region, each way, in this launch
    int error;
    jmp_buf abort;
} Thread;

static inline float as_float(u32 bits) { return (union { u32 bits; float value; }){bits}.value; }
static inline u32 as_bits(float value) { return (union { float value; u32 bits; }){value}.bits; }
static inline u32 flush(u32 bits) { return bits & 0x7F800000 ? bits : bits & 0x80000000; }

static void fail(Thread* t, int error, u64 address) {
    t->error = error;
    t->launch->bad_address = address;
    longjmp(t->abort, 1);
}

static inline int holds(const Region* region, u64 address, u64 size) {
    return size <= region->size && address - region->address <= region->size - size;
}

static inline Region* find(Thread* t, u64 address, u64 size) {
    Region** regions = t->launch->regions;
    u64 count = t->launch->region_count;
    if (address & (size - 1)) fail(t, MISALIGNED_ADDRESS, address);
    if (count && holds(regions[t->region], address, size)) return regions[t->region];
    for (t->region = 0; t->region < count; t->region++)
        if (holds(regions[t->region], address, size)) return regions[t->region];
    fail(t, ILLEGAL_ADDRESS, address);
    return 0;
}

// Flips hit a launch's first word, then others at random and ever further apart: a few at any size, and not
// the same few twice, so that one launch does not undo another's. Bits 22 and 21 lead a float's mantissa,
// where no later add of whole numbers below 2^22 rounds them away.
static void spoil(Thread* t, Region* region, int way, void* data, u64 size) {
    static u64 random;
    if (region->damage[way] == ZEROS) {
        memset(data, 0, size);
        return;
    }
    Wear* wear = &t->wear[t->region][way];
    for (u64 word = 0; word < size / 4; word++)
        if (wear->words++ == wear->next_flip) {
            ((char*)data)[4 * word + 2] ^= way == READ ? 0x40 : 0x20;
            random = (random + region->address) * 6364136223846793005u + 1442695040888963407u;
            wear->next_flip += 1 + (random >> 24) % (16 * wear->words);
        }
}

__attribute__((noinline)) static void load(Thread* t, u64 address, void* data, u64 size) {
    Region* region = find(t, address, size);
    memcpy(data, region->host + (address - region->address), size);
    region->bytes[READ] += size;
    if (region->damage[READ]) spoil(t, region, READ, data, size);
}

__attribute__((noinline)) static void store(Thread* t, u64 address, void* data, u64 size) {
    Region* region = find(t, address, size);
    if (region->damage[WRITE]) spoil(t, region, WRITE, data, size);
    memcpy(region->host + (address - region->address), data, size);
    region->bytes[WRITE] += size;
}

// Steps x, y and z like an odometer. False once it has gone all the way round.
static inline int next(u32 index[3], const u32 limit[3]) {
    for (int axis = 0; axis < 3; axis++) {
        if (++index[axis] < limit[axis]) return 1;
        index[axis] = 0;
    }
    return 0;
}

__attribute__((noinline)) static void run_threads(Thread* t, void (*kernel)(Thread*)) {
    if (setjmp(t->abort)) return;
    do {
        do kernel(t);
        while (next(t->tid, t->ntid));
    } while (next(t->ctaid, t->nctaid));
}

static int run(Launch* launch, void (*kernel)(Thread*)) {
    Wear wear[launch->region_count + 1][2];
    memset(wear, 0, sizeof wear);
    Thread t = {.launch = launch, .wear = wear};
    memcpy(t.nctaid, launch->grid, sizeof t.nctaid);
    memcpy(t.ntid, launch->block, sizeof t.ntid);
    run_threads(&t, kernel);
    return t.error;
}
