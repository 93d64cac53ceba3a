// A CUDA device for the CPU build of torch: its memory is host memory, and its kernels are the
// CPU's. device.py builds and loads it.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <set>
#include <span>

namespace {

using namespace c10;
using at::Tensor;

DeviceIndex device_count = 0;
thread_local DeviceIndex current = 0;
void (*report_sync)(const char* cause) = nullptr;
// A real device could be as slow as this: of the work queued, only what was waited for is done.
std::atomic<uintptr_t> queued = 0, done = 0;

// The host needs the work up to `position`. That is no wait if an earlier one has covered it.
void synchronize(const char* cause, uintptr_t position = queued) {
  if (position <= done) return;
  done = position;
  report_sync(cause);
}

void drain(const char* cause) { synchronize(cause, ++queued); }

Device resolved(Device device) {
  TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
  return {kCUDA, device.has_index() ? device.index() : current};
}

// All streams are one, and an event is a position in it.
struct Guard final : impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device device) const override { current = resolved(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(current, resolved(device).index())};
  }
  Stream getStream(Device d) const noexcept override {
    return Stream(Stream::DEFAULT, Device(kCUDA, d.has_index() ? d.index() : current));
  }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    *event = reinterpret_cast<void*>(queued.load());
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override { return reinterpret_cast<uintptr_t>(event) <= done; }
  void synchronizeEvent(void* event) const override {
    synchronize("Event.synchronize", reinterpret_cast<uintptr_t>(event));
  }
  void synchronizeStream(const Stream&) const override { synchronize("Stream.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { synchronize("synchronize"); }
};

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = alloc_cpu(bytes);
    return {data, data, free_cpu, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} device_memory;

// It remembers its blocks, since pinning decides whether a copy to the host can be asynchronous.
struct PinnedMemory final : Allocator {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::set<const void*>;  // Tensors may outlive static objects.

  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(data);
    free_cpu(data);
  }
  DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(mutex);
    void* data = alloc_cpu(bytes);
    if (data) blocks.insert(data);
    return {data, data, release, kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} pinned_memory;

// torch looks the hooks up by this name.
struct CUDAHooks final : at::CUDAHooksInterface {
  explicit CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(PinnedMemory::mutex);
    return PinnedMemory::blocks.contains(data);
  }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

// The memory of `owner`, labelled as another device's. It keeps that memory alive.
DataPtr borrow(const Storage& owner, Device device) {
  auto release = [](void* storage) { delete static_cast<Storage*>(storage); };
  return {owner.mutable_data(), new Storage(owner), release, device};
}

Storage relabel(const Storage& owner, Device device) {
  Allocator* allocator = device.is_cpu() ? GetCPUAllocator() : &device_memory;
  return {Storage::use_byte_size_t(), owner.nbytes(), borrow(owner, device), allocator, true};
}

void lay_out(const Tensor& tensor, const Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
}

Tensor tensor_over(Storage storage, const Tensor& like) {
  DispatchKeySet keys(storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  lay_out(tensor, like);
  return tensor;
}

// `value` with `change` applied to each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> found;
  map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// One call's CUDA tensors and their CPU twins. What shares a storage on one side shares one on the
// other, so views, in-place results and the kernels' checks for overlap all stay right.
struct Twins {
  Device device;
  std::vector<std::pair<Tensor, Tensor>> tensors;     // CUDA, CPU
  std::vector<std::pair<Storage, Storage>> storages;  // CUDA, CPU

  Storage to_host(const Storage& storage) {
    for (auto& [cuda, cpu] : storages)
      if (cuda.is_alias_of(storage)) return cpu;
    return storages.emplace_back(storage, relabel(storage, kCPU)).second;
  }
  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (auto& [cuda, cpu] : tensors)
      if (cuda.is_same(tensor)) return cpu;
    return tensors.emplace_back(tensor, tensor_over(to_host(tensor.storage()), tensor)).second;
  }
  Storage to_device(const Storage& storage) const {
    for (auto& [cuda, cpu] : storages)
      if (cpu.is_alias_of(storage)) return cuda;
    return relabel(storage, device);
  }
  IValue to_device(const IValue& value) const {
    return map_tensors(value, [&](const Tensor& tensor) {
      for (auto& [cuda, cpu] : tensors)
        if (cpu.is_same(tensor)) return cuda;
      return tensor_over(to_device(tensor.storage()), tensor);
    });
  }
  // Kernels may resize their outputs, or point them at another storage.
  void write_back() const {
    for (auto& [cuda, cpu] : storages) {
      if (cuda.data() == cpu.data()) continue;
      cuda.set_data_ptr_noswap(borrow(cpu, cuda.device()));
      cuda.set_nbytes(cpu.nbytes());
    }
    for (auto& [cuda, cpu] : tensors) {
      if (Storage storage = to_device(cpu.storage()); !storage.is_alias_of(cuda.storage()))
        cuda.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (cuda.sizes() != cpu.sizes() || cuda.strides() != cpu.strides() ||
          cuda.storage_offset() != cpu.storage_offset())
        lay_out(cuda, cpu);
    }
  }
};

// Replaces the call's CUDA arguments by their twins.
Twins move_to_host(std::span<IValue> arguments) {
  ++queued;
  Twins twins{Device(kCUDA, current)};
  for (IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      twins.device = resolved(value.toDevice());
      value = Device(kCPU);
    } else if (value.isStorage() && value.toStorage().device().is_cuda()) {
      value = twins.to_host(value.toStorage());
    } else {
      value = map_tensors(value, [&](const Tensor& tensor) { return twins.to_host(tensor); });
    }
  }
  if (!twins.tensors.empty()) twins.device = twins.tensors[0].first.device();
  return twins;
}

bool is_indexing(const OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return name == "aten::index" || name == "aten::_index_put_impl_";
}

// CUDA takes CPU tensors only as scalars to read, or as indices into a CUDA tensor.
void check_devices(const OperatorHandle& op, std::span<IValue> arguments) {
  std::optional<Device> seen;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Argument& formal = op.schema().arguments()[i];
    bool written = formal.alias_info() && formal.alias_info()->isWrite();
    bool index = is_indexing(op) && formal.name() == "indices";
    for (const Tensor& tensor : tensors_in(arguments[i])) {
      if (tensor.is_cpu() && (index || (tensor.dim() == 0 && !written))) continue;
      TORCH_CHECK(
          tensor.device() == seen.value_or(tensor.device()),
          "Expected all tensors to be on the same device, but found at least two devices, ", *seen,
          " and ", tensor.device(), "! (argument ", formal.name(), " of ", op.schema().name(), ")");
      seen = tensor.device();
    }
  }
}

void report_indexing(const OperatorHandle& op, std::span<IValue> arguments) {
  auto indices = tensors_in(arguments[1]);
  auto is_mask = [](const Tensor& t) { return t.dtype() == kBool || t.dtype() == kByte; };
  if (op.schema().name() == "aten::_index_put_impl_" && arguments[2].toTensor().is_cpu()) {
    bool accumulate = arguments[3].toBool();
    if (indices.size() == 1 && is_mask(indices[0]) && !accumulate) return;  // It is masked_fill_.
    drain("copy to device (indexed assignment of a scalar)");
  }
  for (const Tensor& index : indices) {
    if (index.is_cpu()) drain("copy to device (CPU index)");
    else if (is_mask(index)) drain("boolean mask");
  }
}

// The host waits whenever it needs a value, or the size of a result, from the device.
void report_syncs(const OperatorHandle& op, std::span<IValue> arguments) {
  if (is_indexing(op)) return report_indexing(op, arguments);
  const std::string& name = op.schema().name();
  bool waits =
      op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  // These can be told the size. Other aten operators mean something else by `output_size`.
  if (name == "aten::repeat_interleave" || name.starts_with("fbgemm::"))
    for (const char* size : {"output_size", "permuted_lengths_sum", "total_L"})
      if (auto i = op.schema().argumentIndexWithName(size)) waits = arguments[*i].isNone();
  if (waits) drain(name == "aten::_local_scalar_dense" ? "item" : name.c_str());
}

// FBGEMM's lookups take each array once for every place, and its CPU kernels read the host's.
void move_tables_to_host(const OperatorHandle& op, std::span<IValue> arguments) {
  auto find = [&](const std::string& name) { return op.schema().argumentIndexWithName(name); };
  if (!find("host_weights") || !find("dev_weights")) return;
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::string name = op.schema().arguments()[i].name();
    if (name == "uvm_weights" || name.ends_with("_uvm"))
      TORCH_CHECK(!arguments[i].toTensor().numel(), "The pretend device has no unified memory.");
    if (name == "dev_weights" || name.ends_with("_dev"))
      if (auto host = find(name.replace(name.find("dev"), 3, "host")))
        arguments[*host] = arguments[i];
  }
}

std::span<IValue> top(Stack* stack, size_t count) {
  return {stack->data() + stack->size() - count, count};
}

void run_operator(const OperatorHandle& op, Stack* stack) {
  auto arguments = top(stack, op.schema().arguments().size());
  check_devices(op, arguments);
  report_syncs(op, arguments);
  move_tables_to_host(op, arguments);
  Twins twins = move_to_host(arguments);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  twins.write_back();
  for (IValue& result : top(stack, op.schema().returns().size())) result = twins.to_device(result);
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  // A blocking copy drains the stream in either direction, as does any copy to pageable memory.
  bool waits = to.is_cpu() ? !(non_blocking && to.is_pinned()) : from.is_cpu() && !non_blocking;
  if (to.numel()) ++queued;
  if (waits && to.numel()) drain(to.is_cpu() ? "copy to host" : "copy to device");
  Twins twins{Device(kCUDA, current)};
  twins.to_host(to).copy_(twins.to_host(from));
  return to;
}

// DistributedDataParallel reads its gradients from the future, so that must hold CUDA tensors.
struct DeviceWork final : c10d::Work {
  intrusive_ptr<c10d::Work> work;
  Twins twins;

  DeviceWork(intrusive_ptr<c10d::Work> work, Twins twins) : work(work), twins(twins) {}
  bool isCompleted() override { return work->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout) override { return work->wait(timeout); }
  intrusive_ptr<ivalue::Future> getFuture() override {
    auto future = work->getFuture();
    auto result = [twins = twins](ivalue::Future& done) { return twins.to_device(done.value()); };
    return future->then(result, future->elementType());
  }
};

// DistributedDataParallel insists on a timer for its device.
struct DeviceTimer final : c10d::Timer {
  explicit DeviceTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

// The call keeps its CUDA key, so it reaches the group's CUDA backend, but with the twins.
void run_collective(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (!keys.has(DispatchKey::CUDA)) return op.redispatchBoxed(keys, stack);
  auto arguments = top(stack, op.schema().arguments().size());
  check_devices(op, arguments);
  Twins twins = move_to_host(arguments);
  op.redispatchBoxed(keys, stack);
  for (IValue& result : top(stack, op.schema().returns().size())) {
    if (!result.isCustomClass()) result = twins.to_device(result);
    else result = intrusive_ptr<c10d::Work>(
        make_intrusive<DeviceWork>(result.toCustomClass<c10d::Work>(), twins));
  }
}

// Some of FBGEMM's operators have a backward for the CPU alone, and would silently lose it.
void run_autograd(const OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::AutogradCPU, *stack);
}

void record_stream(Tensor&, Stream) {}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks)
}

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, kCUDA, DeviceTimer)
}

extern "C" void pretend_start(int devices, void (*on_sync)(const char*)) {
  device_count = devices;
  report_sync = on_sync;
  SetAllocator(kCUDA, &device_memory);
}

// Gives a CUDA kernel to every operator loaded so far that has a CPU kernel.
extern "C" void pretend_register_operators() {
  using torch::CppFunction;
  using enum DispatchKey;
  auto library = [](const std::string& space, DispatchKey key) {  // Deleting it would unregister.
    return new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  };
  library("aten", CUDA)->impl("copy_", copy).impl("record_stream", record_stream);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(CPU)) continue;
    std::string space(*name.getNamespace());
    auto add = [&](DispatchKey key, CppFunction kernel) {
      if (!op->hasKernelForDispatchKey(key))
        library(space, key)->impl(toString(name).c_str(), std::move(kernel));
    };
    add(CUDA, CppFunction::makeFromBoxedFunction<run_operator>());
    if (space == "c10d") add(BackendSelect, CppFunction::makeFromBoxedFunction<run_collective>());
    if (space == "fbgemm" && op->hasKernelForDispatchKey(AutogradCPU))
      add(AutogradCUDA, CppFunction::makeFromBoxedFunction<run_autograd>());
  }
}
