#include "tracer/python/interpreter.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "tracer/agent/libraries.h"

namespace planetrace::agent {

Interpreter python;

namespace {

// Each number is an offsetof in that version's headers, on a 64-bit machine. PythonLayout says of
// which field. To support a new version, add its row and mend kSupportedPythons.
// clang-format off
constexpr PythonLayout kPythonLayouts[] = {
    {.minor = 10, .pthread = 176, .c_frame = 0, .top_frame = 24,
     .caller = 24, .code = 32, .owner = 0, .locals = 352,
     .file = 104, .function = 112, .first_line = 40, .ascii_text = 48, .wide_text = 72},
    {.minor = 11, .pthread = 152, .c_frame = 56, .top_frame = 8,
     .caller = 48, .code = 32, .owner = 69, .locals = 72,
     .file = 112, .function = 128, .first_line = 72, .ascii_text = 48, .wide_text = 72},
    {.minor = 12, .pthread = 136, .c_frame = 56, .top_frame = 0,
     .caller = 8, .code = 0, .owner = 70, .locals = 72,
     .file = 112, .function = 128, .first_line = 68, .ascii_text = 40, .wide_text = 56},
    {.minor = 13, .pthread = 152, .c_frame = 0, .top_frame = 72,
     .caller = 8, .code = 0, .owner = 70, .locals = 72,
     .file = 112, .function = 128, .first_line = 68, .ascii_text = 40, .wide_text = 56},
    {.minor = 14, .pthread = 152, .c_frame = 0, .top_frame = 72,
     .caller = 8, .code = 0, .owner = 74, .locals = 80,
     .file = 112, .function = 128, .first_line = 68, .ascii_text = 40, .wide_text = 56},
    {.minor = 15, .pthread = 176, .c_frame = 0, .top_frame = 72,
     .caller = 8, .code = 0, .owner = 74, .locals = 80,
     .file = 112, .function = 128, .first_line = 68, .ascii_text = 40, .wide_text = 56},
};
// clang-format on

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
  // The garbage collector's callbacks.
  find("PyObject_GC_UnTrack", python.untrack);
  find("PyErr_WriteUnraisable", python.write_unraisable);
  if (python.layout.minor >= 13) find("PyErr_FormatUnraisable", python.format_unraisable);
  return has_all;
}

// Names a kind of build in which every object has a longer header, so that no offset holds. Each is
// known by a function that only it exports. Empty for an ordinary build.
const char* UnusualBuildOf(void* library, long minor) {
  if (minor < 13 && dlsym(library, "_Py_ForgetReference") != nullptr) return " (trace-refs)";
  return dlsym(library, "_Py_DecRefShared") != nullptr ? " (free-threaded)" : "";
}

// Fills in `python`. `text` is from Py_GetVersion, and starts like "3.12.1 (main, ...".
PythonSupport DescribeInterpreter(void* library, const char* text) {
  const long minor = strncmp(text, "3.", 2) == 0 ? strtol(text + 2, nullptr, 10) : 0;
  const char* build = UnusualBuildOf(library, minor);
  const auto number_size = static_cast<int>(strcspn(text, " "));
  snprintf(python.version, sizeof python.version, "%.*s%s", number_size, text, build);

  // Structures still move between alphas and betas, whose versions read like "3.15.0b2".
  const bool is_prerelease = strcspn(text, "ab") < static_cast<size_t>(number_size);
  const auto* layout = std::ranges::find(kPythonLayouts, minor, &PythonLayout::minor);
  if (build[0] != '\0' || is_prerelease || layout == std::end(kPythonLayouts)) {
    return PythonSupport::kUnsupported;
  }
  python.layout = *layout;
  return FindPythonSymbols(library) ? PythonSupport::kSupported : PythonSupport::kUnsupported;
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
