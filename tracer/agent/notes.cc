#include "tracer/agent/notes.h"

#include <cstdarg>
#include <cstdio>

#include "tracer/agent/writer.h"

namespace planetrace::agent {
namespace {

enum class NoteLife { kMoment, kLasting };

void AddFormattedNote(const Audience& audience, abi::NoteKind kind, NoteLife life,
                      const char* format, va_list values) {
  char text[sizeof(abi::Note::text)];
  vsnprintf(text, sizeof text, format, values);
  const Writer writer;
  if (!writer) return;
  if (life == NoteLife::kLasting) return writer.accounts().AddLastingNote(audience, kind, text);
  writer.accounts().AddNote(audience, kind, text);
}

}  // namespace

void ReportLoss(Audience audience, const char* format, ...) {
  va_list values;
  va_start(values, format);
  AddFormattedNote(audience, abi::NoteKind::kLoss, NoteLife::kMoment, format, values);
  va_end(values);
}

void Remark(Audience audience, const char* format, ...) {
  va_list values;
  va_start(values, format);
  AddFormattedNote(audience, abi::NoteKind::kRemark, NoteLife::kMoment, format, values);
  va_end(values);
}

void ReportLastingLoss(Audience audience, const char* format, ...) {
  va_list values;
  va_start(values, format);
  AddFormattedNote(audience, abi::NoteKind::kLoss, NoteLife::kLasting, format, values);
  va_end(values);
}

void LastingRemark(Audience audience, const char* format, ...) {
  va_list values;
  va_start(values, format);
  AddFormattedNote(audience, abi::NoteKind::kRemark, NoteLife::kLasting, format, values);
  va_end(values);
}

}  // namespace planetrace::agent
