// The extension hjtorch._ops._cpu. It reads tensors through their Python methods, and takes their sizes on
// trust from hjtorch/_ops/backends/cpp.py. So it needs no torch header, and outlives upgrades of both Python
// and torch.
#include <Python.h>
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <initializer_list>
#include <new>

#include "call.h"

#if defined(HJ_X86_BUILDS)
#include <cpuid.h>
#endif

namespace hj {

Kernels baseline_32, baseline_64, avx2_32, avx2_64, avx512_32, avx512_64;

namespace {

struct InstructionSet {
  const char* name;
  Kernels *float32, *float64;
  bool vnni;
};

InstructionSet sets[5];
int set_count = 0;
ParallelFor parallel_for = nullptr;
std::int32_t (*get_num_threads)(std::uint32_t*) = nullptr;

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;
unsigned long main_thread = 0;  // Python runs signal handlers on this thread alone.
PyObject *contiguous_name, *data_ptr_name;

// Best first.
void find_instruction_sets() {
#if defined(HJ_X86_BUILDS)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  unsigned a = 0, b, c, d;
  const bool avx_vnni = HJ_AVX_VNNI && avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
  if (avx512 && __builtin_cpu_supports("avx512vnni"))
    sets[set_count++] = {"avx512-vnni", avx512_32, avx512_64, true};
  if (avx512) sets[set_count++] = {"avx512", avx512_32, avx512_64, false};
  if (avx_vnni) sets[set_count++] = {"avx2-vnni", avx2_32, avx2_64, true};
  if (avx2) sets[set_count++] = {"avx2", avx2_32, avx2_64, false};
#endif
  sets[set_count++] = {"baseline", baseline_32, baseline_64, false};
}

// First writes to a large new result cost more than computing it, and far less on huge pages. NumPy does the
// same.
void advise_huge_pages(const Call& call, Size item_size) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto advise = [&](void* data, Size bytes) {
    if (!data || (bytes *= call.batches) < Size(2 * kPage)) return;
    const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(data),
                         first = (start + kPage - 1) / kPage * kPage;
    madvise(reinterpret_cast<void*>(first), (start + bytes) / kPage * kPage - first, MADV_HUGEPAGE);
  };
  const Size results = call.points * call.heads;
  advise(call.value, results * item_size);
  advise(call.pass != kValue ? nullptr : call.state, 2 * results * item_size);
  advise(call.pass != kValue ? nullptr : call.index, results * sizeof(Size));
  advise(call.grad_x, call.points * call.dim * item_size);
  advise(call.grad_p, call.heads * call.neurons * call.dim * item_size);
#endif
}

// Reads positional arguments in turn. After an error it reads nothing more, so the caller checks once, at the
// end.
class Arguments {
 public:
  explicit Arguments(PyObject* const* values) : next_(values) {}

  ~Arguments() {
    for (int i = 0; i < held_count_; ++i) Py_DECREF(held_[i]);
  }

  PyObject* object() { return *next_++; }
  Size size() { return PyLong_AsLongLong(object()); }

  // The data of a contiguous tensor, or null for None.
  void* result() { return address(object()); }

  // The data of any tensor, copied if it is not contiguous. Null for None, and for a float, which goes to
  // `number`.
  const void* input(double* number = nullptr) {
    PyObject* value = object();
    if (value == Py_None || PyErr_Occurred()) return nullptr;
    if (number && PyFloat_CheckExact(value)) return *number = PyFloat_AsDouble(value), nullptr;
    PyObject* contiguous = PyObject_CallMethodObjArgs(value, contiguous_name, nullptr);
    return contiguous ? address(held_[held_count_++] = contiguous) : nullptr;
  }

 private:
  static void* address(PyObject* tensor) {
    if (tensor == Py_None || PyErr_Occurred()) return nullptr;
    PyObject* number = PyObject_CallMethodObjArgs(tensor, data_ptr_name, nullptr);
    void* data = number ? PyLong_AsVoidPtr(number) : nullptr;
    Py_XDECREF(number);
    return data;
  }

  PyObject* const* next_;
  PyObject* held_[13];  // The six inputs, the value's gradient and the direction.
  int held_count_ = 0;
};

// Releases the GIL while it exists. When asked on the main thread, it runs Python's signal handlers every 0.1
// s.
class WithoutGil final : public Signals {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(state_); }

  bool interrupted() override {
    if (raised_ || PyThread_get_thread_ident() != main_thread) return raised_;
    const Clock::time_point now = Clock::now();
    if (now < next_look_) return false;
    if (next_look_ != Clock::time_point()) {
      PyEval_RestoreThread(state_);
      raised_ = PyErr_CheckSignals() != 0;
      state_ = PyEval_SaveThread();
    }
    next_look_ = now + std::chrono::milliseconds(100);
    return raised_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  PyThreadState* state_;
  Clock::time_point next_look_;
  std::atomic<bool> raised_{false};
};

// _cpu.pyi names the arguments.
PyObject* run(PyObject*, PyObject* const* values, Py_ssize_t count) {
  constexpr Py_ssize_t kCounts[] = {15, 22, 29, 15};  // For each pass.
  Arguments in(values);
  const Size pass = count ? in.size() : -1;
  if (pass < kValue || pass > kLaplacian || count != kCounts[pass])
    return PyErr_Format(PyExc_TypeError, "run has no pass %lld with %zd arguments", (long long)pass, count);
  Call call{Pass(pass)};
  const Size set = in.size();
  call.allowed = in.size();
  const Size item_size = in.size(), shared = in.size();
  PyObject* sizes = in.object();
  int position = 0;
  for (Size* size : {&call.batches, &call.points, &call.heads, &call.neurons, &call.dim, &call.times})
    *size = PyLong_AsLongLong(PyTuple_GetItem(sizes, position++));
  const Size neurons = call.heads * call.neurons;
  const auto read = [&](std::initializer_list<Input*> inputs, Size shared, double* time) {
    const Size strides[] = {call.points * call.dim, call.points * call.times, neurons * call.dim,
                            neurons * call.times, neurons};
    int k = 0;
    for (Input* input : inputs) *input = {in.input(time), shared >> k & 1 ? 0 : strides[k]}, ++k;
  };
  read({&call.x, &call.t, &call.p, &call.theta, &call.gamma}, shared, &call.time);
  call.eps_array = in.input(&call.eps);
  call.smooth = call.eps_array || call.eps > 0;
  call.value = in.result();
  call.state = in.result();
  call.index = static_cast<Size*>(in.result());
  if (pass == kGradient || pass == kCurvature) {
    call.grad = in.input();
    for (void** grad :
         {&call.grad_x, &call.grad_t, &call.grad_p, &call.grad_theta, &call.grad_gamma, &call.grad_eps})
      *grad = in.result();
  }
  if (pass == kCurvature) {
    read({&call.along_x, &call.along_t, &call.along_p, &call.along_theta, &call.along_gamma}, in.size(),
         nullptr);
    call.along_eps = in.input();
  }
  if (PyErr_Occurred()) return nullptr;
  if (set < 0 || set >= set_count)
    return PyErr_Format(PyExc_ValueError, "no instruction set %lld", (long long)set);

  std::uint32_t threads = 1;
  if (get_num_threads && !forked) get_num_threads(&threads);
  call.threads = threads;
  call.parallel_for = parallel_for;
  call.vnni = sets[set].vnni;

  // A call of fewer operations than this is over within a fraction of a second.
  const bool is_long = double(call.batches) * call.points * neurons * (call.dim + call.times + 10) > 1e9;
  unsigned used;
  try {
    WithoutGil released;
    if (is_long && PyThread_get_thread_ident() == main_thread) call.signals = &released;
    advise_huge_pages(call, item_size);
    used = (item_size == 4 ? sets[set].float32 : sets[set].float64)(call);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const Interrupted&) {
    return nullptr;  // A signal handler has set the exception.
  }
  return PyLong_FromLong(used);
}

PyObject* use_threads(PyObject*, PyObject* arguments) {
  unsigned long long loop, count;
  if (!PyArg_ParseTuple(arguments, "KKk", &loop, &count, &main_thread)) return nullptr;
  parallel_for = reinterpret_cast<ParallelFor>(loop);
  get_num_threads = reinterpret_cast<decltype(get_num_threads)>(count);
  return Py_BuildValue("");
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(set_count);
  for (int i = 0; names && i < set_count; ++i) PyTuple_SetItem(names, i, PyUnicode_FromString(sets[i].name));
  return names;
}

PyMethodDef methods[] = {
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)), METH_FASTCALL, nullptr},
    {"use_threads", use_threads, METH_VARARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cpu", "The CPU kernels of hjtorch.", -1, methods};

}  // namespace
}  // namespace hj

PyMODINIT_FUNC PyInit__cpu() {
  if (hj::set_count == 0) {
    hj::find_instruction_sets();
    pthread_atfork(nullptr, nullptr,
                   [] { hj::forked = true, hj::main_thread = PyThread_get_thread_ident(); });
    hj::contiguous_name = PyUnicode_InternFromString("contiguous");
    hj::data_ptr_name = PyUnicode_InternFromString("data_ptr");
  }
  PyObject* module = PyErr_Occurred() ? nullptr : PyModule_Create(&hj::module);
#if defined(Py_GIL_DISABLED)
  if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
  return module;
}
