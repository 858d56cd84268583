#include "tracer/python/interpreter.h"

#include <atomic>
#include <cstdio>

#include "tracer/agent/libraries.h"

namespace planetrace::agent {

Interpreter python;

namespace {

std::atomic<PythonSupport> python_support;

// False if any is missing.
bool FindPythonSymbols(void* library) {
  bool has_all = true;
  const auto find = [&](const char* name, auto*& symbol) {
    has_all = has_all && FindSymbol(library, name, symbol);
  };
  // Objects and types.
  find("PyImport_Inittab", python.inittab);
  find("_Py_NoneStruct", python.none);
  find("PyExc_DeprecationWarning", python.deprecation_warning);
  find("PyCode_Type", python.code_type);
  find("PyUnicode_Type", python.string_type);
  find("PyFunction_Type", python.function_type);
  find("PyCFunction_Type", python.builtin_type);
  find("PyCMethod_Type", python.builtin_method_type);
  find("PyMethodDescr_Type", python.descriptor_type);
  find("PyMethod_Type", python.bound_method_type);
  find("PyModuleDef_Type", python.module_definition_type);
  find("PyList_Type", python.list_type);
  // The GIL and threads.
  find("Py_IsInitialized", python.is_initialized);
  find("PyGILState_Ensure", python.ensure_gil);
  find("PyGILState_Release", python.release_gil);
  find("PyEval_SaveThread", python.save_thread);
  find("PyEval_RestoreThread", python.restore_thread);
  find("PyThreadState_Get", python.current_thread);
  find("PyInterpreterState_Main", python.main_interpreter);
  find("PyInterpreterState_ThreadHead", python.newest_thread);
  find("PyThreadState_New", python.new_thread);
  find("PyThreadState_GetDict", python.thread_dict);
  // References, modules and calls.
  find("Py_IncRef", python.incref);
  find("Py_DecRef", python.decref);
  find("PyErr_Clear", python.clear_error);
  find("PyErr_Fetch", python.fetch_error);
  find("PyErr_Restore", python.restore_error);
  find("PyImport_ImportModule", python.import_module);
  find("PyImport_GetModuleDict", python.modules);
  find("PySys_GetObject", python.sys_attribute);
  find("PyObject_GetAttrString", python.attribute);
  find("PyObject_SetAttrString", python.set_attribute);
  find("PyObject_Call", python.call);
  find("PyObject_CallMethod", python.call_method);
  find("Py_BuildValue", python.build_value);
  find("PyCMethod_New", python.new_builtin);
  find("PyInstanceMethod_New", python.new_method);
  find("PyCapsule_New", python.new_capsule);
  // Containers and conversions.
  find("PyObject_GetBuffer", python.get_buffer);
  find("PyBuffer_Release", python.release_buffer);
  find("PyTuple_GetItem", python.tuple_item);
  find("PyDict_SetItemString", python.set_dict_item);
  find("PyDict_GetItemString", python.dict_item);
  find("PyDict_DelItemString", python.delete_dict_item);
  find("PyDict_Next", python.next_dict_item);
  find("PyList_Size", python.list_size);
  find("PyList_GetItem", python.list_item);
  find("PyList_Insert", python.insert_in_list);
  find("PyList_SetSlice", python.set_list_slice);
  find("PyLong_AsLong", python.as_long);
  find("PyUnicode_AsUTF8", python.as_utf8);
  find("PyObject_Size", python.length);
  // Exceptions.
  find("PyExc_BaseException", python.base_exception);
  find("PyExc_SystemExit", python.system_exit);
  find("PyLong_Type", python.int_type);
  find("PyType_IsSubtype", python.is_subtype);
  find("PyErr_GetExcInfo", python.handled_exception);
  find("PyException_GetTraceback", python.exception_traceback);
  find("PyException_GetCause", python.exception_cause);
  find("PyException_GetContext", python.exception_context);
  find("PyFrame_GetCode", python.frame_code);
  // The garbage collector's callbacks.
  find("PyObject_GC_UnTrack", python.untrack);
  find("PyErr_WriteUnraisable", python.write_unraisable);
  if (python.layout.minor >= 13) find("PyErr_FormatUnraisable", python.format_unraisable);
  return has_all;
}

class LibrarySymbols final : public stacks::SymbolSource {
 public:
  explicit LibrarySymbols(void* library) : library_(library) {}
  uintptr_t AddressOf(const char* name) const override {
    return reinterpret_cast<uintptr_t>(dlsym(library_, name));
  }

 private:
  void* library_;
};

// Fills in `python`. `text` is from Py_GetVersion, and starts like "3.12.1 (main, ...".
PythonSupport DescribeInterpreter(void* library, const char* text) {
  const PythonSupport support =
      stacks::DescribePython(stacks::ProcessMemory::Unchecked(), LibrarySymbols(library), python);
  // Before 3.11, only this text has the whole version.
  snprintf(python.version, sizeof python.version, "%.*s", static_cast<int>(strcspn(text, " ")),
           text);
  const bool is_usable = support == PythonSupport::kSupported && FindPythonSymbols(library);
  return is_usable ? PythonSupport::kSupported : PythonSupport::kUnsupported;
}

}  // namespace

PythonSupport FindPython() {
  if (python_support != PythonSupport::kAbsent) return python_support;
  void* library = RTLD_DEFAULT;
  const char* (*version)() = nullptr;
  if (!FindSymbol(library, "Py_GetVersion", version)) {
    // A program that embeds Python may have loaded it with RTLD_LOCAL.
    library = OpenLoadedLibrary("libpython");
    if (library != nullptr) FindSymbol(library, "Py_GetVersion", version);
  }
  if (version != nullptr) python_support = DescribeInterpreter(library, version());
  dlerror();  // Clears the error of a failed lookup, which the job would otherwise take for its
              // own.
  return python_support;
}

PythonSupport KnownPythonSupport() { return python_support; }

}  // namespace planetrace::agent
