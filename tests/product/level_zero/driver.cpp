// A Level Zero driver for tests, which runs kernels on Intel's OpenCL runtime for CPUs.
//
// It is as lazy as the API allows: a command runs only when the host waits for an event that
// depends on it, so a missing wait gives wrong numbers. A misuse that a GPU might survive aborts.
// STAND_IN_FAULT injects a fault: lost, hang, memory, compiler, dpas, or replay, which leaves that call out.

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <level_zero/ze_ddi.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

// The sizes that backends/src/level_zero/api.rs asserts of its own structures.
static_assert(sizeof(ze_driver_properties_t) == 40 && sizeof(ze_device_properties_t) == 368);
static_assert(sizeof(ze_device_compute_properties_t) == 88 && sizeof(ze_device_memory_properties_t) == 296);
static_assert(sizeof(ze_command_queue_group_properties_t) == 40 && sizeof(ze_device_ip_version_ext_t) == 24);
static_assert(sizeof(ze_context_desc_t) == 24 && sizeof(ze_command_queue_desc_t) == 40);
static_assert(sizeof(ze_command_list_desc_t) == 24 && sizeof(ze_event_pool_desc_t) == 24);
static_assert(sizeof(ze_event_desc_t) == 32 && sizeof(ze_device_mem_alloc_desc_t) == 24);
static_assert(sizeof(ze_host_mem_alloc_desc_t) == 24 && sizeof(ze_module_desc_t) == 56);
static_assert(sizeof(ze_kernel_desc_t) == 32 && sizeof(ze_device_usablemem_size_ext_properties_t) == 24);

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "test driver, line %d: %s\n", __LINE__, #condition), abort()
#define TAGGED(pointer, tag) REQUIRE((pointer)->stype == ZE_STRUCTURE_TYPE_##tag)
#define LOCKED std::lock_guard guard(everything)
#define OK ZE_RESULT_SUCCESS

static std::mutex everything;

static bool injects(const std::string& fault) {
    const char* chosen = getenv("STAND_IN_FAULT");
    return chosen && fault == chosen;
}

struct _ze_device_handle_t {
    const char* name;
    uint32_t architecture, release, revision, narrowest;
    // Then it is as on an old driver too: no word of free memory.
    bool is_integrated;
    size_t bytes, max_allocation, used;
};

static _ze_device_handle_t devices[] = {
    {"integrated stand-in", 12, 71, 4, 16, true, 64 << 20, 1 << 20},
    {"subgroup 16 stand-in", 20, 1, 0, 16, false, 4ul << 30, 4294959104},
    {"subgroup 32 stand-in", 12, 71, 4, 32, false, 4ul << 30, 4294959104},
    {"subgroup 8 stand-in", 12, 55, 8, 8, false, 4ul << 30, 4294959104},
};

// Only the devices with odd numbers are peers.
static bool reaches(ze_device_handle_t device, ze_device_handle_t other) {
    return device == other || ((device - devices) % 2 && (other - devices) % 2);
}

// What belongs to some other program.
static const size_t TAKEN_BYTES = 1 << 30;

struct OpenCl {
    cl_device_id device;
    cl_context context;
    cl_command_queue queue;
};

static OpenCl& opencl() {
    static OpenCl started = [] {
        OpenCl cl;
        cl_platform_id platform;
        REQUIRE(!clGetPlatformIDs(1, &platform, nullptr));
        REQUIRE(!clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &cl.device, nullptr));
        cl.context = clCreateContext(nullptr, 1, &cl.device, nullptr, nullptr, nullptr);
        cl.queue = clCreateCommandQueueWithProperties(cl.context, cl.device, nullptr, nullptr);
        return cl;
    }();
    return started;
}

template <class T> static ze_result_t give(T* to, T made) { return *to = made, OK; }
template <class T> static ze_result_t destroy(T* object) { return delete object, OK; }

template <class Bytes> static ze_result_t give_bytes(const std::string& bytes, size_t* len, Bytes* to) {
    if (to) memcpy(to, bytes.data(), std::min(*len, bytes.size()));
    return give(len, bytes.size());
}

// ---- Memory: NaN at first, and followed by a page that faults.

struct Allocation {
    size_t bytes;
    ze_device_handle_t device;
    ze_context_handle_t context;
};
static std::map<const char*, Allocation> allocations;
static const size_t PAGE = 4096;

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

static ze_result_t allocate(ze_context_handle_t context, size_t bytes, size_t alignment, ze_device_handle_t device, void** to) {
    LOCKED;
    if (device) {
        if (bytes > device->max_allocation) return ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
        if (injects("memory") && device->used > 0) return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
        // A real one would livelock.
        REQUIRE((device->used += bytes) <= device->bytes - (device->is_integrated ? 0 : TAKEN_BYTES));
    }
    size_t span = whole_pages(bytes);
    char* pages = (char*)mmap(nullptr, span + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(pages != MAP_FAILED && !mprotect(pages + span, PAGE, PROT_NONE));
    if (device) memset(pages, 0xff, span);
    char* start = pages + (span - bytes) / alignment * alignment;
    allocations[start] = {bytes, device, context};
    return give(to, (void*)start);
}

static const Allocation& check_allocated(const void* place, size_t len) {
    auto after = allocations.upper_bound((const char*)place);
    REQUIRE(after != allocations.begin());
    auto& [start, allocation] = *--after;
    REQUIRE((const char*)place + len <= start + allocation.bytes);
    return allocation;
}

static ze_result_t release(ze_context_handle_t, void* start) {
    LOCKED;
    auto [bytes, device, context] = allocations.at((char*)start);
    if (device) device->used -= bytes;
    allocations.erase((char*)start);
    // The addresses are never used again, so work that is still queued cannot find them valid.
    void* pages = (void*)((size_t)start / PAGE * PAGE);
    mmap(pages, whole_pages(bytes) + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return OK;
}

// ---- Lists and events.

struct _ze_event_pool_handle_t {
    ze_context_handle_t context;
    std::vector<ze_device_handle_t> devices;
};

struct _ze_event_handle_t {
    ze_event_pool_handle_t pool;
    bool is_signalled;
    ze_command_list_handle_t signaller;
    int waiters;
};

struct Command {
    std::function<void()> run;
    ze_event_handle_t signal;
    std::vector<ze_event_handle_t> waits;
};

struct _ze_command_list_handle_t {
    ze_context_handle_t context;
    ze_device_handle_t device;
    bool is_immediate, computes, is_closed, is_running;
    std::deque<Command> commands;
};

static bool has_launched;

static ze_result_t append(ze_command_list_handle_t list, ze_event_handle_t signal, uint32_t count,
                          ze_event_handle_t* waits, std::function<void()> run) {
    LOCKED;
    REQUIRE(!list->is_closed);
    auto sees = [&](auto event) { return event->pool->context == list->context && std::ranges::count(event->pool->devices, list->device); };
    REQUIRE(std::all_of(waits, waits + count, sees));
    if (signal) {
        REQUIRE(sees(signal));
        REQUIRE(list->is_immediate && !signal->is_signalled && !signal->signaller);
        signal->signaller = list;
    }
    for (uint32_t i = 0; i < count; i++) waits[i]->waiters++;
    list->commands.push_back({run, signal, {waits, waits + count}});
    return OK;
}

static void run_until(ze_event_handle_t event) {
    while (!event->is_signalled) {
        REQUIRE(event->signaller);
        Command next = std::move(event->signaller->commands.front());
        event->signaller->commands.pop_front();
        for (auto wait : next.waits) run_until(wait), wait->waiters--;
        next.run();
        if (next.signal) next.signal->is_signalled = true, next.signal->signaller = nullptr;
    }
}

static ze_result_t await(ze_event_handle_t event, uint64_t nanoseconds) {
    LOCKED;
    if (has_launched && injects("lost")) return ZE_RESULT_ERROR_DEVICE_LOST;
    if (has_launched && injects("hang")) return usleep(nanoseconds / 1000), ZE_RESULT_NOT_READY;
    if (nanoseconds > 0) run_until(event);
    return event->is_signalled ? OK : ZE_RESULT_NOT_READY;
}

// ---- Modules and kernels.

// DPAS as cl_intel_subgroup_matrix_multiply_accumulate defines it. Only the form of this subgroup
// size exists, so the other one does not compile.
static const char* DPAS = R"(
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define intel_sub_group_f16_f16_matrix_mad_k16 software_dpas
#if DPAS_LANES == 8
typedef int8 dpas_rows;
#define DPAS_ROWS(k) as_half16(intel_sub_group_shuffle(a, k / 2) >> k % 2 * 16).even
#else
typedef short8 dpas_rows;
#define DPAS_ROWS(k) as_half8(intel_sub_group_shuffle(a, k))
#endif
__attribute__((noinline)) float8 software_dpas(dpas_rows a, int8 b, float8 sums) {
    #pragma nounroll
    for (uint k = 0; k < DPAS_DEPTH; k++) {
        sums += convert_float8(DPAS_ROWS(k)) * (float)as_half2(b.s0 >> k % 2 * 16).x;
        if (k % 2) b = b.s12345670;
    }
    return sums;
}
)";

struct _ze_module_handle_t { cl_program program; };
struct _ze_module_build_log_handle_t { std::string text; };
struct _ze_kernel_handle_t {
    cl_kernel kernel;
    size_t workgroup[3];
    std::vector<std::string> arguments;
};

static ze_result_t build(ze_context_handle_t, ze_device_handle_t device, const ze_module_desc_t* how,
                         ze_module_handle_t* module, ze_module_build_log_handle_t* log) {
    TAGGED(how, MODULE_DESC);
    auto& cl = opencl();
    const uint8_t* input = how->pInputModule;
    // Optimizing takes eight times as long, which only a real model repays.
    std::string flags = getenv("STAND_IN_OPTIMIZE") ? "" : "-cl-opt-disable";
    cl_program program;
    if (how->format == ZE_MODULE_FORMAT_NATIVE) {
        program = clCreateProgramWithBinary(cl.context, 1, &cl.device, &how->inputSize, &input, nullptr, nullptr);
    } else if (injects("compiler")) {
        return ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE;
    } else if (how->format == ZE_MODULE_FORMAT_IL_SPIRV) {
        program = clCreateProgramWithIL(cl.context, input, how->inputSize, nullptr);
        // Unoptimized, the runtime gets the shuffles of SPIR-V wrong.
        flags = "";
    } else {
        REQUIRE(how->format == 3 && input[how->inputSize - 1] == 0);
        const char* source = (const char*)input;
        const char* parts[] = {strstr(source, "matrix_mad_k16") ? DPAS : "\n", source};
        program = clCreateProgramWithSource(cl.context, 2, parts, nullptr, nullptr);
        flags += " -cl-std=CL3.0 -DDPAS_LANES=" + std::to_string(device->narrowest);
        flags += injects("dpas") ? " -DDPAS_DEPTH=0" : " -DDPAS_DEPTH=16";
    }
    cl_int status = clBuildProgram(program, 1, &cl.device, flags.c_str(), nullptr, nullptr);
    std::string text(1 << 16, 0);
    clGetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, text.size(), text.data(), nullptr);
    if (log) *log = new _ze_module_build_log_handle_t{text};
    return status ? ZE_RESULT_ERROR_MODULE_BUILD_FAILURE : give(module, new _ze_module_handle_t{program});
}

static ze_result_t launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel, const ze_group_count_t* grid,
                          ze_event_handle_t signal, uint32_t count, ze_event_handle_t* waits) {
    REQUIRE(list->computes);
    const size_t* size = kernel->workgroup;
    std::vector<size_t> threads{grid->groupCountX * size[0], grid->groupCountY * size[1], grid->groupCountZ * size[2]};
    return append(list, signal, count, waits, [threads, copy = *kernel] {
        for (size_t i = 0; i < copy.arguments.size(); i++) {
            const std::string& value = copy.arguments[i];
            void* pointer;
            if (value.size() == sizeof pointer) {
                check_allocated(*(void**)memcpy(&pointer, value.data(), sizeof pointer), 1);
                REQUIRE(!clSetKernelArgSVMPointer(copy.kernel, i, pointer));
            } else {
                REQUIRE(!clSetKernelArg(copy.kernel, i, value.size(), value.data()));
            }
        }
        auto queue = opencl().queue;
        REQUIRE(!clEnqueueNDRangeKernel(queue, copy.kernel, 3, nullptr, threads.data(), copy.workgroup, 0, nullptr, nullptr));
        REQUIRE(!clFinish(queue));
        has_launched = true;
    });
}

// ---- The tables that the loader asks for. The harness supplies the others, which are empty.

extern "C" ze_result_t empty_table(ze_api_version_t, void*) { return OK; }

#define TABLE(Name, name, ...) \
    ze_result_t zeGet##Name##ProcAddrTable(ze_api_version_t, ze_##name##_dditable_t* t) { __VA_ARGS__ return OK; }

static ze_result_t list_drivers(uint32_t* count, ze_driver_handle_t* to) {
    static void* driver[4];
    if (to) *to = (ze_driver_handle_t)driver;
    return give(count, 1u);
}

TABLE(Global, global,
    t->pfnInit = [](auto) { return OK; };
    t->pfnInitDrivers = [](auto count, auto to, auto) { return list_drivers(count, to); };)

TABLE(Driver, driver,
    t->pfnGet = list_drivers;
    t->pfnGetApiVersion = [](auto, auto to) { return give(to, ZE_API_VERSION_CURRENT); };
    t->pfnGetExtensionProperties = [](auto, auto count, auto) { return give(count, 0u); };
    t->pfnGetProperties = [](auto, auto to) {
        TAGGED(to, DRIVER_PROPERTIES);
        return give(&to->driverVersion, 1u << 24 | 2 << 16 | 34567);
    };)

static ze_result_t describe(ze_device_handle_t device, ze_device_properties_t* to) {
    LOCKED;
    TAGGED(to, DEVICE_PROPERTIES);
    // The backend keeps its tiles small for a device that says it is a CPU.
    to->type = device->is_integrated ? ZE_DEVICE_TYPE_GPU : ZE_DEVICE_TYPE_CPU;
    to->flags = device->is_integrated ? ZE_DEVICE_PROPERTY_FLAG_INTEGRATED : 0;
    to->vendorId = 0x8086;
    to->maxMemAllocSize = device->max_allocation;
    strcpy(to->name, device->name);
    for (auto more = (ze_base_properties_t*)to->pNext; more; more = (ze_base_properties_t*)more->pNext) {
        if (more->stype == ZE_STRUCTURE_TYPE_DEVICE_IP_VERSION_EXT) {
            ((ze_device_ip_version_ext_t*)more)->ipVersion = device->architecture << 22 | device->release << 14 | device->revision;
        } else if (!device->is_integrated) {
            TAGGED(more, DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES);
            ((ze_device_usablemem_size_ext_properties_t*)more)->currUsableMemSize = device->bytes - TAKEN_BYTES - device->used;
        }
    }
    return OK;
}

TABLE(Device, device,
    t->pfnGet = [](auto, auto count, auto to) {
        for (uint32_t i = 0; to && i < *count; i++) to[i] = &devices[i];
        return give(count, (uint32_t)std::size(devices));
    };
    t->pfnGetProperties = describe;
    t->pfnCanAccessPeer = [](auto device, auto other, auto to) { return give(to, (ze_bool_t)reaches(device, other)); };
    t->pfnGetComputeProperties = [](auto device, auto to) {
        TAGGED(to, DEVICE_COMPUTE_PROPERTIES);
        to->maxTotalGroupSize = 1024, to->maxSharedLocalMemory = 64 << 10, to->numSubGroupSizes = 0;
        for (uint32_t size = device->narrowest; size <= 32; size *= 2) to->subGroupSizes[to->numSubGroupSizes++] = size;
        return OK;
    };
    t->pfnGetMemoryProperties = [](auto device, auto count, auto to) {
        if (to) { TAGGED(to, DEVICE_MEMORY_PROPERTIES); to->totalSize = device->bytes; }
        return give(count, 1u);
    };
    t->pfnGetCommandQueueGroupProperties = [](auto device, auto count, auto to) {
        for (uint32_t i = 0; to && i < *count; i++) {
            TAGGED(&to[i], COMMAND_QUEUE_GROUP_PROPERTIES);
            to[i].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY | (i ? 0 : ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE);
        }
        return give(count, device->is_integrated ? 1u : 2u);
    };)

struct _ze_context_handle_t { void* unused[4]; };

TABLE(Context, context,
    t->pfnCreate = [](auto, auto how, auto to) { TAGGED(how, CONTEXT_DESC); return give(to, new _ze_context_handle_t{}); };
    t->pfnDestroy = destroy;)

TABLE(Mem, mem,
    t->pfnAllocDevice = [](auto context, auto how, auto bytes, auto alignment, auto device, auto to) {
        TAGGED(how, DEVICE_MEM_ALLOC_DESC);
        return allocate(context, bytes, alignment, device, to);
    };
    t->pfnAllocHost = [](auto context, auto how, auto bytes, auto alignment, auto to) {
        TAGGED(how, HOST_MEM_ALLOC_DESC);
        return allocate(context, bytes, alignment, nullptr, to);
    };
    t->pfnFree = release;)

TABLE(CommandList, command_list,
    t->pfnCreateImmediate = [](auto context, auto device, auto how, auto to) {
        TAGGED(how, COMMAND_QUEUE_DESC);
        REQUIRE(how->flags == ZE_COMMAND_QUEUE_FLAG_IN_ORDER && how->mode == ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
        return give(to, new _ze_command_list_handle_t{context, device, true, how->ordinal == 0});
    };
    t->pfnCreate = [](auto context, auto device, auto how, auto to) {
        TAGGED(how, COMMAND_LIST_DESC);
        REQUIRE(how->flags == ZE_COMMAND_LIST_FLAG_IN_ORDER);
        return give(to, new _ze_command_list_handle_t{context, device, false, how->commandQueueGroupOrdinal == 0});
    };
    t->pfnClose = [](auto list) { return give(&list->is_closed, true); };
    t->pfnDestroy = [](auto list) {
        REQUIRE(list->is_immediate ? list->commands.empty() : !list->is_running);
        return destroy(list);
    };
    t->pfnAppendBarrier = [](auto list, auto signal, auto count, auto waits) { return append(list, signal, count, waits, [] {}); };
    t->pfnAppendLaunchKernel = launch;
    t->pfnAppendMemoryCopy = [](auto list, auto to, auto from, auto len, auto signal, auto count, auto waits) {
        return append(list, signal, count, waits, [=] {
            for (auto& end : {check_allocated(to, len), check_allocated(from, len)})
                REQUIRE(end.context == list->context && (!end.device || reaches(list->device, end.device)));
            memcpy(to, from, len);
        });
    };
    t->pfnAppendMemoryFill = [](auto list, auto to, auto pattern, auto pattern_len, auto len, auto signal, auto count, auto waits) {
        REQUIRE(pattern_len == 4 && len % 4 == 0);
        uint32_t word = *(const uint32_t*)pattern;
        return append(list, signal, count, waits, [=] { check_allocated(to, len), std::fill_n((uint32_t*)to, len / 4, word); });
    };)

TABLE(CommandListExp, command_list_exp,
    if (injects("replay")) return OK;
    t->pfnImmediateAppendCommandListsExp = [](auto queue, auto list_count, auto lists, auto signal, auto count, auto waits) {
        auto list = lists[0];
        REQUIRE(list_count == 1 && queue->is_immediate && list->is_closed && !list->is_running);
        list->is_running = true;
        return append(queue, signal, count, waits, [list] {
            for (auto& command : list->commands) command.run();
            list->is_running = false;
        });
    };)

TABLE(EventPool, event_pool,
    t->pfnCreate = [](auto context, auto how, auto count, auto devices, auto to) {
        TAGGED(how, EVENT_POOL_DESC);
        REQUIRE(how->flags == ZE_EVENT_POOL_FLAG_HOST_VISIBLE);
        return give(to, new _ze_event_pool_handle_t{context, {devices, devices + count}});
    };
    t->pfnDestroy = destroy;)

TABLE(Event, event,
    t->pfnCreate = [](auto pool, auto how, auto to) {
        TAGGED(how, EVENT_DESC);
        REQUIRE(how->signal == ZE_EVENT_SCOPE_FLAG_HOST);
        return give(to, new _ze_event_handle_t{pool});
    };
    t->pfnHostSynchronize = await;
    t->pfnHostReset = [](auto event) { LOCKED; REQUIRE(!event->signaller && !event->waiters); return give(&event->is_signalled, false); };
    t->pfnDestroy = [](auto event) { LOCKED; REQUIRE(!event->signaller && !event->waiters); return destroy(event); };)

TABLE(Module, module,
    t->pfnCreate = build;
    t->pfnGetNativeBinary = [](auto module, auto len, auto to) {
        REQUIRE(!clGetProgramInfo(module->program, CL_PROGRAM_BINARY_SIZES, sizeof *len, len, nullptr));
        REQUIRE(!to || !clGetProgramInfo(module->program, CL_PROGRAM_BINARIES, sizeof to, &to, nullptr));
        return OK;
    };
    t->pfnDestroy = [](auto module) { return clReleaseProgram(module->program), destroy(module); };)

TABLE(ModuleBuildLog, module_build_log,
    t->pfnGetString = [](auto log, auto len, auto to) { return give_bytes(log->text, len, to); };
    t->pfnDestroy = destroy;)

TABLE(Kernel, kernel,
    t->pfnCreate = [](auto module, auto how, auto to) {
        TAGGED(how, KERNEL_DESC);
        cl_kernel kernel = clCreateKernel(module->program, how->pKernelName, nullptr);
        return kernel ? give(to, new _ze_kernel_handle_t{kernel}) : ZE_RESULT_ERROR_INVALID_KERNEL_NAME;
    };
    t->pfnSetGroupSize = [](auto kernel, auto x, auto y, auto z) {
        return kernel->workgroup[0] = x, kernel->workgroup[1] = y, kernel->workgroup[2] = z, OK;
    };
    t->pfnSetArgumentValue = [](auto kernel, auto index, auto len, auto value) {
        if (index >= kernel->arguments.size()) kernel->arguments.resize(index + 1);
        return give(&kernel->arguments[index], std::string((const char*)value, len));
    };
    t->pfnDestroy = [](auto kernel) { return clReleaseKernel(kernel->kernel), destroy(kernel); };)
