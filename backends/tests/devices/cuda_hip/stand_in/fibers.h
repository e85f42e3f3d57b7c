// Runs the threads of a workgroup as fibers. A wave goes as far as it can before the next one
// starts, and the order turns round from one workgroup to the next, so a missing barrier shows.

#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <ucontext.h>

namespace stand_in {

enum class State { ready, at_barrier, at_wave, done };

struct Fiber {
    jmp_buf context;
    State state;
    bool has_stack;
    unsigned shows;
    Place place;
};

constexpr unsigned most_threads = 1024, stack_bytes = 256 << 10;

Place place;
static Fiber fibers[most_threads], *current;
static jmp_buf scheduler;
static std::function<void()> body;
// Two sets, since a lane may show again before the others have read.
static Shown shown[2][most_threads];

static void pause(State state) {
    current->state = state;
    if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

static void live() {
    for (;;) {
        body();
        pause(State::done);
    }
}

static void resume(Fiber& fiber) {
    current = &fiber;
    place = fiber.place;
    if (_setjmp(scheduler)) return;
    if (fiber.has_stack) _longjmp(fiber.context, 1);
    static ucontext_t first;
    getcontext(&first);
    first.uc_stack = {.ss_sp = malloc(stack_bytes), .ss_size = stack_bytes};
    makecontext(&first, live, 0);
    fiber.has_stack = true;
    setcontext(&first);
}

void barrier() { pause(State::at_barrier); }

const Shown* show(const Shown& own) {
    Shown* slot = &shown[current->shows++ % 2][current - fibers];
    *slot = own;
    pause(State::at_wave);
    return slot - place.lane;
}

float dot(const float* a, const float* b, unsigned len) {
    float sum = 0;
    for (unsigned i = 0; i < len; i++) sum += a[i] * b[i];
    return sum;
}

// Runs a wave to its next barrier, and says whether there was one.
static bool run_wave(Fiber* wave, unsigned lanes, bool backwards) {
    for (;;) {
        bool at_barrier = false;
        Fiber* showing = nullptr;
        for (unsigned i = 0; i < lanes; i++) {
            Fiber& fiber = wave[backwards ? lanes - 1 - i : i];
            if (fiber.state != State::done) resume(fiber);
            at_barrier |= fiber.state == State::at_barrier;
            if (fiber.state == State::at_wave) showing = &fiber;
        }
        if (!showing) return at_barrier;
        if (at_barrier) {
            fputs("stand-in: part of a wave skipped a subgroup operation\n", stderr);
            abort();
        }
        Shown* all = &shown[(showing->shows - 1) % 2][wave - fibers];
        for (unsigned i = 0; i < lanes; i++) all[i].is_active = wave[i].state == State::at_wave;
    }
}

static void run_workgroup(Dim size, Dim block, Dim grid, unsigned lanes, bool backwards) {
    const unsigned threads = size.x * size.y * size.z, waves = (threads + lanes - 1) / lanes;
    for (unsigned i = 0; i < waves * lanes; i++) {
        const Dim thread = {i % size.x, i / size.x % size.y, i / size.x / size.y};
        fibers[i].state = i < threads ? State::ready : State::done;
        fibers[i].shows = 0;
        fibers[i].place = {thread, block, grid, i % lanes};
    }
    for (bool goes_on = true; goes_on;) {
        goes_on = false;
        for (unsigned i = 0; i < waves; i++) {
            goes_on |= run_wave(&fibers[(backwards ? waves - 1 - i : i) * lanes], lanes, backwards);
        }
    }
}

}
