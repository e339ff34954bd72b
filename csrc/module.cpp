// The extension hjtorch._ops._cpu. It takes addresses and sizes, which hjtorch/_ops/cpp.py has checked, so it
// needs no torch header and outlives upgrades of both Python and torch.
#include <Python.h>
#include <pthread.h>
#include <sys/mman.h>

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
  advise(call.grad ? nullptr : call.state, 2 * results * item_size);
  advise(call.grad ? nullptr : call.index, results * sizeof(Size));
  advise(call.grad_x, call.points * call.dim * item_size);
  advise(call.grad_p, call.heads * call.neurons * call.dim * item_size);
#endif
}

// Reads positional arguments in turn. The caller looks for an error once, at the end.
struct Arguments {
  PyObject* const* next;

  Size size() { return PyLong_AsLongLong(*next++); }
  double number() { return PyFloat_AsDouble(*next++); }
  void* address() { return PyLong_AsVoidPtr(*next++); }
  Input input() { return {address(), size()}; }
};

PyObject* run(PyObject*, PyObject* const* values, Py_ssize_t count) {
  constexpr Py_ssize_t kForward = 26, kBackward = 33;
  if (count != kForward && count != kBackward)
    return PyErr_Format(PyExc_TypeError, "run takes %zd or %zd arguments, got %zd", kForward, kBackward,
                        count);
  Arguments in{values};
  Call call{};
  const Size set = in.size();
  call.allowed = in.size();
  const Size item_size = in.size();
  for (Size* size : {&call.batches, &call.points, &call.heads, &call.neurons, &call.dim, &call.times})
    *size = in.size();
  for (Input* input : {&call.x, &call.t, &call.p, &call.theta, &call.gamma}) *input = in.input();
  call.time = in.number();
  call.smooth = in.size();
  call.eps = in.number();
  call.eps_array = in.address();
  call.value = in.address();
  call.state = in.address();
  call.index = static_cast<Size*>(in.address());
  if (count == kBackward) {
    call.grad = in.address();
    for (void** grad :
         {&call.grad_x, &call.grad_t, &call.grad_p, &call.grad_theta, &call.grad_gamma, &call.grad_eps})
      *grad = in.address();
  }
  if (PyErr_Occurred()) return nullptr;
  if (set < 0 || set >= set_count)
    return PyErr_Format(PyExc_ValueError, "no instruction set %lld", (long long)set);

  std::uint32_t threads = 1;
  if (get_num_threads && !forked) get_num_threads(&threads);
  call.threads = threads;
  call.parallel_for = parallel_for;
  call.vnni = sets[set].vnni;

  long used = -1;
  Py_BEGIN_ALLOW_THREADS;
  advise_huge_pages(call, item_size);
  try {
    used = (item_size == 4 ? sets[set].float32 : sets[set].float64)(call);
  } catch (const std::bad_alloc&) {
  }
  Py_END_ALLOW_THREADS;
  return used < 0 ? PyErr_NoMemory() : PyLong_FromLong(used);
}

PyObject* use_threads(PyObject*, PyObject* arguments) {
  unsigned long long loop, count;
  if (!PyArg_ParseTuple(arguments, "KK", &loop, &count)) return nullptr;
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
    pthread_atfork(nullptr, nullptr, [] { hj::forked = true; });
  }
  return PyModule_Create(&hj::module);
}
