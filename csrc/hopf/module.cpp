// The extension hjtorch.pde._norms._cpu. It takes addresses and sizes on trust from
// hjtorch/pde/_norms/cpp.py.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <new>

#include "pair.h"

namespace hj {

PairSolver baseline_64, avx2_64;

namespace {

PairSolver* build(bool plainest) {
#if defined(HJ_X86_BUILDS)
  if (!plainest && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2_64;
#endif
  return baseline_64;
}

// _cpu.pyi names the arguments.
PyObject* solve(PyObject*, PyObject* arguments) {
  const char* record;
  Py_ssize_t length;
  Pair pair;
  Points points{};
  long long x, times, results, loop, count, item_size, first, width;
  int plainest;
  if (!PyArg_ParseTuple(arguments, "y#LLLLddLLLLip", &record, &length, &count, &item_size, &x, &times,
                        &points.time, &points.tolerance, &results, &first, &width, &loop,
                        &points.threads.threads, &plainest))
    return nullptr;
  if (length != sizeof pair) return PyErr_Format(PyExc_ValueError, "pair must have %zu bytes", sizeof pair);
  std::memcpy(&pair, record, sizeof pair);
  points.count = count, points.item_size = item_size, points.first = first, points.width = width;
  points.x = reinterpret_cast<const void*>(x), points.times = reinterpret_cast<const double*>(times);
  points.results = reinterpret_cast<void*>(results);
  points.threads.parallel_for = reinterpret_cast<ParallelFor>(loop);

  PyObject* failed = nullptr;
  PyThreadState* state = PyEval_SaveThread();
  try {
    count = build(plainest)(pair, points);
    PyEval_RestoreThread(state), failed = PyLong_FromLongLong(count);
  } catch (const std::bad_alloc&) {
    PyEval_RestoreThread(state), PyErr_NoMemory();
  }
  return failed;
}

PyMethodDef methods[] = {{"solve", solve, METH_VARARGS, nullptr}, {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cpu", "Hopf's formula for pairs of norms.", -1, methods};

}  // namespace
}  // namespace hj

PyMODINIT_FUNC PyInit__cpu() {
  PyObject* module = PyModule_Create(&hj::module);
#if defined(Py_GIL_DISABLED)
  if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
  return module;
}
