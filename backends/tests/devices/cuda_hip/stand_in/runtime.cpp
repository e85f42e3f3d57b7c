// A libamdhip64, a libhiprtc and a libamd_comgr that run kernels on the CPU.
//
// Work is put off until the host has asked twice whether it is done, so a missing wait fails.
// Device memory ends at a guard page and starts as NaN. The GPUs are those of gpus.txt.
// All are lost while the file that STAND_IN_LOST_IF names exists.

#define RUNTIME
#include "device.h"
#include "fibers.h"

#include <array>
#include <cstring>
#include <deque>
#include <dlfcn.h>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>
#include <vector>

using std::string;
using Work = std::function<void()>;
using Graph = std::vector<Work>;

enum Status { ok = 0, invalid = 1, no_memory = 2, bad_image = 200, not_ready = 600, lost = 719, not_supported = 801 };

struct Gpu { string architecture, fault; };

struct Stream {
    size_t device;
    std::deque<Work> queue;
    size_t finished = 0;
    Graph* capture = nullptr;
    // The stream that has joined this one's capture, until this one waits for it.
    Stream* branch = nullptr;
    // What every query answers, once the GPU's fault has struck.
    Status failure = ok;
};

struct Event { Stream* stream = nullptr; size_t after = 0; bool was_asked = false; };
struct Program { string source, result; };

static std::mutex lock;
static std::map<char*, size_t> allocations;
static thread_local size_t device;
// For the tests: how many branches this thread's captures have had.
static thread_local size_t branches;
extern "C" size_t stand_in_branches() { return branches; }
constexpr size_t total_memory = 1 << 30;

static const std::vector<Gpu> gpus = [] {
    std::vector<Gpu> all;
    std::ifstream file(FOLDER "/gpus.txt");
    for (Gpu gpu; file >> gpu.architecture >> gpu.fault;) all.push_back(gpu);
    const char* list = getenv("HIP_VISIBLE_DEVICES");
    if (!list) return all;
    std::vector<Gpu> visible;
    std::istringstream indices(list);
    for (string index; std::getline(indices, index, ',');) visible.push_back(all.at(atoi(index.c_str())));
    return visible;
}();

static bool are_all_lost() {
    const char* sign = getenv("STAND_IN_LOST_IF");
    return sign && access(sign, F_OK) == 0;
}

static string contents(const string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

static string temporary(const string& contents) {
    string path = FOLDER "/temporary-XXXXXX";
    close(mkstemp(path.data()));
    std::ofstream(path, std::ios::binary) << contents;
    return path;
}

static bool is_allocated(const void* start, size_t len) {
    auto after = allocations.upper_bound((char*)start);
    return after-- != allocations.begin() && (char*)start + len <= after->first + after->second;
}

static Status enqueue(Stream* stream, Work work) {
    if (stream->capture) stream->capture->push_back(work); else stream->queue.push_back(work);
    return ok;
}

static size_t pages(size_t bytes) { return (bytes + getpagesize() - 1) / getpagesize() * getpagesize(); }

#define API(name, ...) extern "C" Status name(__VA_ARGS__)
#define LOCKED std::lock_guard<std::mutex> guard(lock)

API(hipInit, unsigned) { return ok; }
API(hipRuntimeGetVersion, int* version) { *version = 60342134; return ok; }
API(hipGetDeviceCount, int* count) { *count = gpus.size(); return ok; }
API(hipDeviceGet, int* id, int ordinal) { *id = ordinal; return ok; }
API(hipSetDevice, int id) { device = id; return ok; }
// Only the GPUs with even numbers are peers.
API(hipDeviceCanAccessPeer, int* can, int id, int peer) { *can = id % 2 == 0 && peer % 2 == 0; return ok; }
API(hipDeviceEnablePeerAccess, int peer, unsigned) { return device % 2 == 0 && peer % 2 == 0 ? ok : invalid; }
API(hipDeviceTotalMem, size_t* bytes, int) { *bytes = total_memory; return ok; }
API(hipMemGetInfo, size_t* free, size_t* total) { *free = *total = total_memory; return ok; }
API(hipDeviceGetName, char* name, int len, int id) { snprintf(name, len, "Stand-in %s", gpus[id].architecture.c_str()); return ok; }
API(hipDrvGetErrorString, int status, const char** text) { *text = status == lost ? "launch failure" : "invalid value"; return ok; }

API(hipGetDevicePropertiesR0600, char* properties, int id) {
    memset(properties, 0, 1472);
    sprintf(properties + 1160, "%s:xnack-", gpus[id].architecture.c_str());
    return ok;
}

API(hipMalloc, char** start, size_t bytes) {
    if (bytes > total_memory) return no_memory;
    LOCKED;
    char* region = (char*)mmap(0, pages(bytes) + getpagesize(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(region, pages(bytes), PROT_READ | PROT_WRITE);
    *start = region + pages(bytes) - bytes;
    memset(*start, 0xff, bytes);
    allocations[*start] = bytes;
    return ok;
}

API(hipFree, char* start) {
    LOCKED;
    if (!allocations.count(start)) return invalid;
    const size_t bytes = allocations.extract(start).mapped();
    munmap(start + bytes - pages(bytes), pages(bytes) + getpagesize());
    return ok;
}

API(hipHostMalloc, char** start, size_t bytes, unsigned) { return hipMalloc(start, bytes); }
API(hipHostFree, char* start) { return hipFree(start); }
API(hipHostRegister, char* start, size_t bytes, unsigned) { LOCKED; allocations[start] = bytes; return ok; }
API(hipHostUnregister, char* start) { LOCKED; return allocations.erase(start) ? ok : invalid; }

API(hipMemsetD8Async, void* to, char byte, size_t len, Stream* stream) {
    LOCKED;
    return is_allocated(to, len) ? enqueue(stream, [=] { memset(to, byte, len); }) : invalid;
}

// The host's side must be pinned, or the real call would block.
API(hipMemcpyDtoDAsync, void* to, void* from, size_t len, Stream* stream) {
    LOCKED;
    if (!is_allocated(to, len) || !is_allocated(from, len)) return invalid;
    return enqueue(stream, [=] { memcpy(to, from, len); });
}
API(hipMemcpyHtoDAsync, void* to, void* from, size_t len, Stream* stream) { return hipMemcpyDtoDAsync(to, from, len, stream); }
API(hipMemcpyDtoHAsync, void* to, void* from, size_t len, Stream* stream) { return hipMemcpyDtoDAsync(to, from, len, stream); }

API(hipStreamCreateWithFlags, Stream** stream, unsigned) { return are_all_lost() ? lost : (*stream = new Stream{device}, ok); }
API(hipStreamDestroy, Stream* stream) { delete stream; return ok; }
API(hipEventCreateWithFlags, Event** event, unsigned) { return are_all_lost() ? lost : (*event = new Event, ok); }
API(hipEventDestroy, Event* event) { delete event; return ok; }

API(hipEventRecord, Event* event, Stream* stream) {
    LOCKED;
    *event = {stream, stream->finished + stream->queue.size()};
    return ok;
}

static Status run_until(const Event& event) {
    for (Stream* stream = event.stream; stream && stream->finished < event.after; stream->finished++) {
        if (stream->failure == ok) stream->queue.front()();
        if (stream->failure != ok) return stream->failure;
        stream->queue.pop_front();
    }
    return ok;
}

API(hipEventQuery, Event* event) {
    if (are_all_lost()) return lost;
    LOCKED;
    const bool is_pending = event->stream && event->stream->finished < event->after;
    return is_pending && !std::exchange(event->was_asked, true) ? not_ready : run_until(*event);
}

API(hipStreamWaitEvent, Stream* stream, Event* event, unsigned) {
    LOCKED;
    Stream* other = event->stream;
    if (other && other->device != device && gpus[device].fault == "refuses_peers") return invalid;
    if (other && other->capture && !stream->capture) return stream->capture = new Graph, other->branch = stream, ok;
    if (other && other == stream->branch) {
        // A branch runs as late as it may, so a launch that should have waited for it goes wrong.
        for (const Work& work : *other->capture) stream->capture->push_back(work);
        delete std::exchange(other->capture, nullptr);
        return stream->branch = nullptr, branches++, ok;
    }
    return enqueue(stream, [stream, awaited = *event] { stream->failure = run_until(awaited); });
}

// A binary is its length, then a shared library.
API(hipModuleLoadData, void** module, const size_t* binary) {
    size_t len;
    memcpy(&len, binary, sizeof len);
    const string path = temporary({(const char*)(binary + 1), len});
    *module = dlopen(path.c_str(), RTLD_NOW);
    unlink(path.c_str());
    return *module ? ok : bad_image;
}

API(hipModuleGetFunction, void** function, void* module, const char* name) {
    *function = module;
    return dlsym(module, name) ? ok : invalid;
}

API(hipModuleUnload, void* module) { dlclose(module); return ok; }

API(hipModuleLaunchKernel, void* module, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j,
    unsigned k, unsigned, Stream* stream, void** parameters, void**) {
    using Argument = unsigned long long;
    if (x * y * z == 0 || i * j * k > stand_in::most_threads) return invalid;
    const auto run_thread = (void (*)(const Argument*))dlsym(module, "run_thread");
    const auto poison = (void (*)())dlsym(module, "poison");
    std::array<Argument, 32> arguments;
    ((void (*)(void**, Argument*))dlsym(module, "copy_arguments"))(parameters, arguments.data());
    const Gpu& gpu = gpus[device];
    const unsigned lanes = gpu.architecture[3] == '9' ? 64 : 32;
    LOCKED;
    if (gpu.fault == "hangs") return enqueue(stream, [=] { stream->failure = not_ready; });
    if (gpu.fault == "is_lost") return enqueue(stream, [=] { stream->failure = lost; });
    return enqueue(stream, [=] {
        static unsigned launches;
        stand_in::body = [&] { run_thread(arguments.data()); };
        launches++;
        for (unsigned n = 0; n < x * y * z; n++) {
            const unsigned at = launches % 2 ? n : x * y * z - 1 - n;
            poison();
            stand_in::run_workgroup({i, j, k}, {at % x, at / x % y, at / x / y}, {x, y, z}, lanes, (launches / 2 + at) % 2);
        }
    });
}

API(hipStreamBeginCapture, Stream* stream, int) {
    if (gpus[device].fault == "cannot_record") return not_supported;
    stream->capture = new Graph;
    return ok;
}

API(hipStreamEndCapture, Stream* stream, Graph** graph) { *graph = std::exchange(stream->capture, nullptr); return stream->branch ? invalid : ok; }
API(hipGraphInstantiateWithFlags, Graph** instance, Graph* graph, size_t) { *instance = new Graph(*graph); return ok; }
API(hipGraphDestroy, Graph* graph) { delete graph; return ok; }
API(hipGraphExecDestroy, Graph* instance) { delete instance; return ok; }

API(hipGraphLaunch, Graph* instance, Stream* stream) {
    LOCKED;
    return enqueue(stream, [=] { for (const Work& work : *instance) work(); });
}

static const char* const other_targets[] = {"amdgcn-amd-amdhsa--gfx906"};
API(amd_comgr_get_isa_count, size_t* count) { *count = std::size(other_targets); return ok; }
API(amd_comgr_get_isa_name, size_t index, const char** name) { *name = other_targets[index]; return ok; }

API(hiprtcVersion, int* major, int* minor) { *major = 9, *minor = 0; return ok; }
API(hiprtcCreateProgram, Program** program, const char* source, ...) { *program = new Program{source}; return ok; }
API(hiprtcDestroyProgram, Program** program) { delete *program; return ok; }
API(hiprtcGetCodeSize, Program* program, size_t* len) { *len = program->result.size(); return ok; }
API(hiprtcGetCode, Program* program, char* to) { program->result.copy(to, string::npos); return ok; }
API(hiprtcGetProgramLogSize, Program* program, size_t* len) { return hiprtcGetCodeSize(program, len); }
API(hiprtcGetProgramLog, Program* program, char* to) { return hiprtcGetCode(program, to); }

API(hiprtcCompileProgram, Program* program, int count, const char** options) {
    const string architecture = strchr(options[0], '=') + 1, &source = program->source;
    string flags = " -D__GFX" + architecture.substr(3, architecture.size() - 5) + "__";
    for (int i = 0; i < count; i++) if (options[i][1] == 'D') flags += string(" ") + options[i];
    const size_t start = source.rfind("void kernel_") + 5;
    const string entry = source.substr(start, source.find('(', start) - start);
    for (const Gpu& gpu : gpus) {
        if (gpu.architecture != architecture) continue;
        const bool has_matrices = entry == "kernel_gemm" || entry == "kernel_flash";
        if (gpu.fault == "rejects_matrices" && has_matrices) return program->result = "no such instruction", invalid;
        if (gpu.fault == "has_another_layout") flags += " -DOTHER_LAYOUT";
        if (gpu.fault == "cannot_compile") flags += " -D_Float16=no_such_type";
    }
    const string path = temporary(source + "\nSTAND_IN_EXPORT(" + entry + ")\n");
    const string command = "g++ -x c++ -std=c++17 -w -O0 -pipe -shared -fPIC -nostdlib -fno-exceptions "
        "-fno-asynchronous-unwind-tables -fno-gnu-unique -fno-threadsafe-statics "
        "-Wl,-Bsymbolic -ffp-contract=off "
        "-fsanitize=shift,signed-integer-overflow,integer-divide-by-zero,float-cast-overflow "
        "-fsanitize-undefined-trap-on-error -include '" FOLDER "/device.h' '" + path + "'" + flags +
        " -x none '" FOLDER "/lib/libamdhip64.so' -lm -lgcc -o '" + path + ".out' 2>'" + path + ".log'";
    const bool compiled = system(command.c_str()) == 0;
    const string library = contents(path + ".out");
    const size_t len = library.size();
    program->result = compiled ? string((const char*)&len, sizeof len) + library : contents(path + ".log");
    for (const char* ending : {"", ".out", ".log"}) unlink((path + ending).c_str());
    return compiled ? ok : invalid;
}
