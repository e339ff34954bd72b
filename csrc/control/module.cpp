// The extension hjtorch._minimax._solver. It takes addresses and sizes on trust from hjtorch/_minimax/cpp.py.
#include <Python.h>

#include <new>

#include "program.h"

namespace hj {

Solver search_baseline_64, search_avx2_64, across_baseline_64, across_avx2_64;

namespace {

// The build whose vectors hold this many numbers, of one point or `across` points.
Solver* build_for(Size lanes, bool across) {
#if defined(HJ_X86_BUILDS)
  if (lanes == 4) return across ? across_avx2_64 : search_avx2_64;
#endif
  return across ? across_baseline_64 : search_baseline_64;
}

PyObject* most_lanes(PyObject*, PyObject*) {
#if defined(HJ_X86_BUILDS)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return PyLong_FromLong(4);
#endif
  return PyLong_FromLong(2);
}

// _solver.pyi names the arguments.
PyObject* search(PyObject*, PyObject* const* values, Py_ssize_t count) {
  constexpr Py_ssize_t kArguments = 16;
  if (count != kArguments)
    return PyErr_Format(PyExc_TypeError, "search takes %zd arguments, got %zd", kArguments, count);
  const auto size = [&] { return Size(PyLong_AsLongLong(*values++)); };
  const auto address = [&] { return PyLong_AsVoidPtr(*values++); };
  Search search{};
  const Size lanes = size();
  Solver* solver = build_for(lanes, size());
  search.alternatives = static_cast<const Alternative*>(address());
  search.count = size();
  search.earliest = size();
  search.tolerance = PyFloat_AsDouble(*values++);
  search.points = size();
  search.item_size = size();
  search.x = address();
  search.extra = static_cast<const double*>(address());
  search.extra_stride = size();
  search.results = address();
  search.first = size();
  search.width = size();
  search.threads.parallel_for = reinterpret_cast<ParallelFor>(address());
  search.threads.threads = size();
  if (PyErr_Occurred()) return nullptr;

  Size open = -1;
  PyThreadState* state = PyEval_SaveThread();
  try {
    open = solver(search);
  } catch (const std::bad_alloc&) {
  }
  PyEval_RestoreThread(state);
  return open < 0 ? PyErr_NoMemory() : PyLong_FromLongLong(open);
}

PyMethodDef methods[] = {
    {"search", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(search)), METH_FASTCALL, nullptr},
    {"most_lanes", most_lanes, METH_NOARGS, nullptr},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_solver", "The interior-point solver of hjtorch.", -1, methods};

}  // namespace
}  // namespace hj

PyMODINIT_FUNC PyInit__solver() {
  PyObject* module = PyModule_Create(&hj::module);
#if defined(Py_GIL_DISABLED)
  if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
  return module;
}
