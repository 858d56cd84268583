#include "tracer/python/interpreter.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "tracer/agent/libraries.h"

namespace planetrace::agent {

Interpreter python;

namespace {

// From offsetof on each version's headers, for 64-bit machines.
constexpr PythonLayout kPythonLayouts[] = {
    {10, 176, 0, 24, 24, 32, 0, 104, 112, 40, 48, 72},
    {11, 152, 56, 8, 48, 32, 69, 112, 128, 72, 48, 72},
    {12, 136, 56, 0, 8, 0, 70, 112, 128, 68, 40, 56},
    {13, 152, 0, 72, 8, 0, 70, 112, 128, 68, 40, 56},
    {14, 152, 0, 72, 8, 0, 74, 112, 128, 68, 40, 56},
    {15, 176, 0, 72, 8, 0, 74, 112, 128, 68, 40, 56},
};

std::atomic<PythonSupport> python_support;

bool FindPythonSymbols(void* library) {
  const auto find = [library](const char* name, auto*& symbol) {
    return FindSymbol(library, name, symbol);
  };
  return find("PyImport_Inittab", python.inittab) && find("_Py_NoneStruct", python.none) &&
         find("PyExc_DeprecationWarning", python.deprecation_warning) &&
         find("PyCode_Type", python.code_type) && find("PyUnicode_Type", python.string_type) &&
         find("PyFunction_Type", python.function_type) &&
         find("PyCFunction_Type", python.builtin_type) &&
         find("PyCMethod_Type", python.builtin_method_type) &&
         find("PyMethodDescr_Type", python.descriptor_type) &&
         find("PyMethod_Type", python.bound_method_type) &&
         find("PyModuleDef_Type", python.module_definition_type) &&
         find("PyList_Type", python.list_type) && find("Py_IsInitialized", python.is_initialized) &&
         find("PyGILState_Ensure", python.ensure_gil) &&
         find("PyGILState_Release", python.release_gil) &&
         find("PyEval_SaveThread", python.save_thread) &&
         find("PyEval_RestoreThread", python.restore_thread) &&
         find("PyThreadState_Get", python.current_thread) &&
         find("PyInterpreterState_Main", python.main_interpreter) &&
         find("PyInterpreterState_ThreadHead", python.newest_thread) &&
         find("PyThreadState_New", python.new_thread) &&
         find("PyThreadState_GetDict", python.thread_dict) &&
         find("PyObject_SetAttrString", python.set_attribute) &&
         find("PyObject_Call", python.call) && find("PyInstanceMethod_New", python.new_method) &&
         find("PyCapsule_New", python.new_capsule) &&
         find("PyObject_GetBuffer", python.get_buffer) &&
         find("PyBuffer_Release", python.release_buffer) &&
         find("PyTuple_GetItem", python.tuple_item) &&
         find("PyDict_SetItemString", python.set_dict_item) && find("Py_IncRef", python.incref) &&
         find("Py_DecRef", python.decref) && find("PyErr_Clear", python.clear_error) &&
         find("PyImport_ImportModule", python.import_module) &&
         find("PyImport_GetModuleDict", python.modules) &&
         find("PySys_GetObject", python.sys_attribute) &&
         find("PyObject_GetAttrString", python.attribute) &&
         find("PyObject_CallMethod", python.call_method) &&
         find("Py_BuildValue", python.build_value) && find("PyCMethod_New", python.new_builtin) &&
         find("PyDict_GetItemString", python.dict_item) &&
         find("PyDict_DelItemString", python.delete_dict_item) &&
         find("PyDict_Next", python.next_dict_item) && find("PyList_Size", python.list_size) &&
         find("PyList_GetItem", python.list_item) && find("PyList_Insert", python.insert_in_list) &&
         find("PyList_SetSlice", python.set_list_slice) && find("PyLong_AsLong", python.as_long) &&
         find("PyUnicode_AsUTF8", python.as_utf8);
}

// `text` starts like "3.12.1 (main, ...".
bool IsSupportedPython(void* library, const char* text) {
  const long minor = strncmp(text, "3.", 2) == 0 ? strtol(text + 2, nullptr, 10) : 0;
  // Each of these builds has a longer header on every object.
  const char* variant = "";
  if (dlsym(library, "_Py_DecRefShared") != nullptr) variant = " (free-threaded)";
  if (minor < 13 && dlsym(library, "_Py_ForgetReference") != nullptr) variant = " (trace-refs)";
  snprintf(python.version, sizeof python.version, "%.*s%s", static_cast<int>(strcspn(text, " ")),
           text, variant);
  // Structures still move between alphas and betas.
  if (variant[0] != '\0' || strpbrk(python.version, "ab") != nullptr) return false;
  for (const PythonLayout& layout : kPythonLayouts) {
    if (layout.minor != minor) continue;
    python.layout = layout;
    return FindPythonSymbols(library);
  }
  return false;
}

}  // namespace

PythonSupport FindPython() {
  if (python_support != PythonSupport::kAbsent) return python_support;
  void* library = RTLD_DEFAULT;
  const char* (*version)() = nullptr;
  if (!FindSymbol(library, "Py_GetVersion", version)) {
    library = OpenLoadedLibrary("libpython");
    if (library != nullptr) FindSymbol(library, "Py_GetVersion", version);
  }
  if (version != nullptr) {
    python_support = IsSupportedPython(library, version()) ? PythonSupport::kSupported
                                                           : PythonSupport::kUnsupported;
  }
  dlerror();  // Or the job's next call would get ours.
  return python_support;
}

PythonSupport KnownPythonSupport() { return python_support; }

}  // namespace planetrace::agent
