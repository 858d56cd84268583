#pragma once

#include "client/report/json_writer.h"
#include "client/report/picture_data.h"

namespace planetrace::report {

// Adds them to their finding's object, as the scripts in page/ read them.
void WritePictures(const FindingPictures& pictures, JsonWriter& json);

}  // namespace planetrace::report
