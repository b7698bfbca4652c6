#include "engine/stall.h"

#include <cmath>
#include <map>

namespace roundel {
namespace {

constexpr size_t kTitlesShown = 6;

std::string report(const Matcher& matcher, const std::vector<const Match*>& stalled) {
  std::map<int, std::vector<std::string>> owed;
  double longest = 0;
  for (const Match* match : stalled) {
    longest = std::max(longest, match->waited_seconds);
    for (const int rank : matcher.missing(*match)) owed[rank].push_back(match->request().title());
  }
  std::string text = concat(
      "operations have waited up to ", longest,
      " s for ranks that are alive but have not submitted them. Those ranks are either slow or "
      "took another path through the program; every rank must submit the same operations under "
      "the same names.\nMissing ranks:");
  for (auto& [rank, titles] : owed) {
    if (const size_t count = titles.size(); count > kTitlesShown) {
      titles.resize(kTitlesShown);
      titles.push_back(concat("and ", count - kTitlesShown, " more"));
    }
    text += concat("\n", rank, ": [", list_of(titles), "]");
  }
  return text;
}

}  // namespace

StallVerdict review_stalls(Matcher& matcher, const StallLimits& limits, double elapsed) {
  std::vector<const Match*> to_mention;
  std::vector<const Match*> overdue;
  for (Match* match : matcher.waiting()) {
    // A rank that has joined is meant to wait for as long as the others work.
    if (match->request().kind == Kind::Join) continue;
    // The first review starts the clock: the operation may be only a moment old.
    const double before = match->waited_seconds;
    match->waited_seconds = before < 0 ? 0 : before + elapsed;
    if (before < 0) continue;
    if (limits.shutdown_seconds > 0 && match->waited_seconds >= limits.shutdown_seconds) {
      overdue.push_back(match);
    }
    const auto warnings_by = [&](double age) { return std::floor(age / limits.warning_seconds); };
    // Of the ranks that wait, the lowest speaks for all.
    const bool speaker = std::ranges::none_of(std::span(match->requests).first(match->set->me),
                                              [](const auto& request) { return bool{request}; });
    if (speaker && limits.warning_seconds > 0 &&
        warnings_by(match->waited_seconds) > warnings_by(before)) {
      to_mention.push_back(match);
    }
  }
  StallVerdict verdict;
  if (!to_mention.empty()) verdict.warning = "roundel: " + report(matcher, to_mention);
  if (!overdue.empty()) {
    verdict.fatal.emplace(ErrorKind::Shutdown, "Horovod has been shut down at the stall limit: ",
                          report(matcher, overdue));
  }
  return verdict;
}

}  // namespace roundel
