// What the page draws beside its findings. Each picture is bounded, however large the job is.
#pragma once

#include <memory>
#include <vector>

#include "client/diagnose/findings.h"

namespace planetrace::report {

struct FindingPictures;  // In picture_data.h, so that only the page depends on what they hold.

// An entry for each of the leading findings that has the data for any picture.
using Pictures = std::vector<std::shared_ptr<const FindingPictures>>;

Pictures MakePictures(const Profile& profile, const std::vector<Finding>& findings);

// Null if the finding has none.
const FindingPictures* PicturesOf(const Pictures& pictures, const Finding& finding);

}  // namespace planetrace::report
