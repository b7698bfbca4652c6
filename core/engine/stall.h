#pragma once

#include <optional>
#include <string>

#include "engine/matcher.h"

namespace roundel {

struct StallLimits {
  double warning_seconds = 0;  // 0 means never.
  double shutdown_seconds = 0;
};

struct StallVerdict {
  std::optional<std::string> warning;
  std::optional<Error> fatal;
};

// Ages this rank's unmatched operations by `elapsed` seconds and says what is due.
StallVerdict review_stalls(Matcher& matcher, const StallLimits& limits, double elapsed);

}  // namespace roundel
