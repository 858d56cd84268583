#include "tracer/python/function_wrapper.h"

namespace planetrace::agent {

PyObject* ArgumentAt(PyObject* args, ssize_t index) {
  PyObject* argument = python.tuple_item(args, index);
  if (argument == nullptr) python.clear_error();
  return argument;
}

std::string_view TextIn(PyObject* object) {
  const bool is_string = object != nullptr && object->type == python.string_type;
  const char* text = is_string ? python.as_utf8(object) : nullptr;
  python.clear_error();
  return text == nullptr ? "" : text;
}

// A module may call exec on its own globals before it has defined the function, or after that.
void WrapWatchedFunction(PyObject* globals, WatchedFunction& watched) {
  PyObject* owner = watched.owning_class != nullptr
                        ? python.dict_item(globals, watched.owning_class)
                        : python.dict_item(python.modules(), watched.module.data());
  const Reference original(owner == nullptr ? nullptr : python.attribute(owner, watched.name));
  // Only these two types take `self` as a plain first argument, as the wrapper passes it on. The
  // second is a method that a class inherits from an extension made with nanobind.
  if (!original || (original.get()->type != python.function_type &&
                    !TypeNameOf(original.get()).ends_with("nb_method"))) {
    return;
  }
  watched.definition = {watched.name, reinterpret_cast<void*>(watched.wrapper),
                        kMethodVarArgs | kMethodKeywords, nullptr};
  const Reference wrapper(
      python.new_builtin(&watched.definition, original.get(), nullptr, nullptr));
  if (!wrapper) return;
  // A built-in function in a class is not given `self` unless it is made a method.
  const Reference method(watched.owning_class ? python.new_method(wrapper.get()) : nullptr);
  if (watched.owning_class != nullptr && !method) return;
  python.set_attribute(owner, watched.name, method ? method.get() : wrapper.get());
  python.clear_error();
}

}  // namespace planetrace::agent
