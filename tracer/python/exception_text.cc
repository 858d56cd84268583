#include "tracer/python/exception_text.h"

#include <algorithm>
#include <charconv>
#include <span>
#include <string_view>

#include "tracer/python/function_wrapper.h"

namespace planetrace::agent {
namespace {

// With these limits, a traceback always fits the page.
constexpr int kMostChained = 4;
constexpr int kMostTracebackFrames = 48;  // The chained exceptions share them.
constexpr size_t kMostPathBytes = 150;
constexpr size_t kMostFunctionBytes = 60;
constexpr size_t kMostHeadlineBytes = 500;  // Of "Type: message", inside a traceback.

// Appends to a NUL-terminated buffer, and ends it in an ellipsis if not everything fits.
class BoundedText {
 public:
  explicit BoundedText(std::span<char> room) : room_(room) { room_[0] = '\0'; }

  void Add(std::string_view text) {
    for (const char c : text) {
      if (size_ + 1 == room_.size()) {
        std::fill_n(&room_[size_ - 3], 3, '.');
        break;
      }
      room_[size_++] = c == '\0' ? ' ' : c;
    }
    room_[size_] = '\0';
  }
  void AddNumber(long number) {
    char digits[24];
    Add({digits, std::to_chars(digits, digits + sizeof digits, number).ptr});
  }
  // Of a longer string, only the last `most_bytes`. It may hold surrogates, as file names do.
  void AddString(PyObject* string, size_t most_bytes = SIZE_MAX) {
    if (string == nullptr || string->type != python.string_type) return Add("?");
    const Reference bytes(python.call_method(string, "encode", "ss", "utf-8", "backslashreplace"));
    PyBuffer buffer{};
    if (!bytes || python.get_buffer(bytes.get(), &buffer, 0) != 0) return python.clear_error();
    const auto size = static_cast<size_t>(buffer.size);
    const size_t kept = std::min(size, most_bytes);
    if (kept < size) Add("...");
    Add({static_cast<const char*>(buffer.data) + size - kept, kept});
    python.release_buffer(&buffer);
  }

 private:
  std::span<char> room_;
  size_t size_ = 0;
};

PyObject* TypeOf(PyObject* object) {
  return static_cast<PyObject*>(const_cast<void*>(object->type));
}

// Whether the interpreter alone can turn it into text.
bool IsPlainValue(PyObject* value, int depth = 0) {
  constexpr int kDeepest = 3;
  constexpr ssize_t kMostItems = 64;
  const std::string_view type = TypeNameOf(value);
  if (type != "tuple" && type != "list") {
    return type == "str" || type == "int" || type == "float" || type == "bool" || type == "bytes" ||
           type == "NoneType";
  }
  for (ssize_t i = 0; depth < kDeepest && i < kMostItems; ++i) {
    PyObject* item = type == "tuple" ? python.tuple_item(value, i) : python.list_item(value, i);
    python.clear_error();
    if (item == nullptr) return true;
    if (!IsPlainValue(item, depth + 1)) return false;
  }
  return false;
}

void AddExceptionMessage(PyObject* exception, BoundedText& text) {
  const Reference args(python.attribute(exception, "args"));
  const Reference to_string(python.attribute(TypeOf(exception), "__str__"));
  if (!args || !to_string) return;
  if (TypeNameOf(to_string.get()) == "wrapper_descriptor" &&
      (IsPlainValue(args.get()) || TypeNameOf(exception).ends_with("ExceptionGroup"))) {
    const Reference message(python.call_method(exception, "__str__", nullptr));
    if (!message || python.length(message.get()) == 0) return;
    text.Add(": ");
    return text.AddString(message.get());
  }
  for (ssize_t i = 0; PyObject* argument = ArgumentAt(args.get(), i); ++i) {
    text.Add(i == 0 ? ": " : ", ");
    if (IsPlainValue(argument)) {
      text.AddString(Reference(python.call_method(argument, "__str__", nullptr)).get());
    } else {
      text.Add("<");
      text.Add(TypeNameOf(argument));
      text.Add(">");
    }
  }
}

// "ValueError: bad shape"
void WriteHeadline(PyObject* exception, std::span<char> room) {
  BoundedText text(room);
  const Reference module(python.attribute(TypeOf(exception), "__module__"));
  const std::string_view name = TextIn(module.get());
  if (!name.empty() && name != "builtins" && name != "__main__" && name != "__mp_main__") {
    text.Add(name);
    text.Add(".");
  }
  text.AddString(Reference(python.attribute(TypeOf(exception), "__qualname__")).get());
  AddExceptionMessage(exception, text);
}

void AddTracebackEntry(PyObject* entry, BoundedText& text) {
  const Reference code(python.frame_code(FieldAt<PyObject*>(entry, kTracebackFrameAt)));
  const Reference line(python.attribute(entry, "tb_lineno"));
  text.Add("  File \"");
  text.AddString(Reference(AttributeOrNull(code.get(), "co_filename")).get(), kMostPathBytes);
  text.Add("\", line ");
  text.AddNumber(line ? python.as_long(line.get()) : -1);
  python.clear_error();
  text.Add(", in ");
  text.AddString(Reference(AttributeOrNull(code.get(), "co_name")).get(), kMostFunctionBytes);
  text.Add("\n");
}

// Of too many frames, it keeps the outermost few and the innermost.
void AddTracebackFrames(PyObject* exception, long most, BoundedText& text) {
  const Reference first(TracebackOf(exception));
  if (!first) return;
  const auto next = [](PyObject* entry) { return FieldAt<PyObject*>(entry, kTracebackNextAt); };
  long count = 0;
  for (PyObject* entry = first.get(); entry != nullptr; entry = next(entry)) ++count;
  const long left_out = std::max(count - most, 0L);
  const long outermost = most / 4;
  text.Add("Traceback (most recent call last):\n");
  long index = 0;
  for (PyObject* entry = first.get(); entry != nullptr; entry = next(entry), ++index) {
    if (index < outermost || index >= outermost + left_out) {
      AddTracebackEntry(entry, text);
    } else if (index == outermost) {
      text.Add("  [frames left out: ");
      text.AddNumber(left_out);
      text.Add("]\n");
    }
  }
}

struct ChainedException {
  PyObject* exception = nullptr;  // The one after it in time keeps it alive.
  bool is_cause = false;          // Else it was being handled when that one was raised.
};

ChainedException PredecessorOf(PyObject* exception) {
  if (const Reference cause(python.exception_cause(exception)); cause) return {cause.get(), true};
  const Reference is_suppressed(python.attribute(exception, "__suppress_context__"));
  if (!is_suppressed || python.as_long(is_suppressed.get()) != 0) return {};
  return {Reference(python.exception_context(exception)).get(), false};
}

}  // namespace

PyObject* TracebackOf(PyObject* exception) {
  PyObject* const traceback = python.exception_traceback(exception);
  if (traceback != python.none) return traceback;
  python.decref(traceback);
  return nullptr;
}

void WriteExceptionText(PyObject* exception, abi::ExitPage& page) {
  WriteHeadline(exception, page.exception);

  ChainedException chain[kMostChained] = {{exception}};  // The latest first.
  int length = 1;
  for (; length < kMostChained; ++length) {
    const ChainedException earlier = PredecessorOf(chain[length - 1].exception);
    const auto is_same = [&](const auto& one) { return one.exception == earlier.exception; };
    if (earlier.exception == nullptr || std::any_of(chain, chain + length, is_same)) break;
    chain[length] = earlier;
  }
  BoundedText text(page.traceback);
  for (int i = length; i-- > 0;) {
    AddTracebackFrames(chain[i].exception, kMostTracebackFrames / length, text);
    char headline[kMostHeadlineBytes];
    WriteHeadline(chain[i].exception, headline);
    text.Add(headline);
    text.Add("\n");
    if (i == 0) break;
    text.Add(chain[i].is_cause ? "\nThat was the cause of:\n\n" : "\nWhile that was handled:\n\n");
  }
}

}  // namespace planetrace::agent
