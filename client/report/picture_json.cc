#include "client/report/picture_json.h"

namespace planetrace::report {
namespace {

double WholeNs(int64_t ps) { return std::round(ToNs(ps)); }

// Times count from the start of the window. The many spans and steps are tuples, to save room.
void WriteRankTimeline(const RankTimeline& timeline, JsonWriter& json) {
  const auto at = [&](int64_t time_ps) { return WholeNs(time_ps - timeline.window.start_ps); };
  const auto put_ends = [&](const Interval& time) {
    json.Put("start", at(time.start_ps));
    json.Put("end", at(time.end_ps));
  };
  const auto put_span = [&](const RankTimeline::Span& span) {
    json.Tuple(at(span.start_ps), at(span.end_ps), WholeNs(span.covered_ps), span.count, span.name);
  };
  json.Put("from", std::round(timeline.window_start_ns));
  json.Put("length", WholeNs(timeline.window.ps()));
  if (const auto incident = timeline.incident) {
    json.Object("incident", [&] { put_ends(*incident); });
  }
  json.List("names", timeline.names);
  json.Objects("lanes", timeline.lanes, [&](const RankTimeline::Lane& lane) {
    json.Put("label", lane.label);
    json.Put("process", lane.process);
    json.Put("host", lane.host);
    json.Put("processes", lane.processes);
    json.Put("is_at_fault", lane.is_at_fault ? 1 : 0);
    json.Put("least_waited", WholeNs(lane.least_waited_ps));
    json.Put("most_waited", WholeNs(lane.most_waited_ps));
    json.Object("seen", [&] { put_ends(lane.seen); });
    json.List("steps", lane.steps, [&](const RankTimeline::Steps& steps) {
      json.Tuple(at(steps.start_ps), at(steps.end_ps), steps.first, steps.last,
                 WholeNs(steps.work_ps), WholeNs(steps.parts.loading_ps),
                 WholeNs(steps.parts.gc_ps), WholeNs(steps.parts.compilation_ps));
    });
    json.List("waits", lane.waits, put_span);
    json.List("compilations", lane.compilations, put_span);
    if (lane.open.ps() > 0) {
      json.Object("open", [&] {
        put_ends(lane.open);
        json.Put("name", lane.open_name);
      });
    }
    if (!lane.ending.empty()) {
      json.Object("ending", [&] {
        json.Put("time", at(lane.end_ps));
        json.Put("text", lane.ending);
      });
    }
  });
}

void WriteWaitGraph(const WaitGraph& graph, JsonWriter& json) {
  json.Objects("nodes", graph.nodes, [&](const WaitGraph::Node& node) {
    json.Put("label", node.label);
    json.Put("processes", node.processes);
    json.Put("is_at_fault", node.is_at_fault ? 1 : 0);
  });
  json.Objects("arrows", graph.arrows, [&](const WaitGraph::Arrow& arrow) {
    json.Put("from", arrow.from);
    json.Put("to", arrow.to);
    json.Put("where", arrow.where);
    json.Put("time", std::round(arrow.ns));
    json.Put("waits", arrow.waits);
  });
}

void WriteFlameComparison(const FlameComparison& comparison, JsonWriter& json) {
  json.Put("label", comparison.title);
  json.Put("own", comparison.own_label);
  json.Put("usual", comparison.usual_label);
  json.Put("is_sampled", comparison.is_sampled ? 1 : 0);
  json.Put("has_running_lines", comparison.has_running_lines ? 1 : 0);
  json.Objects("frames", comparison.frames, [&](const FlameComparison::Frame& frame) {
    json.Put("name", frame.name);
    json.Put("parent", frame.parent);
    json.Put("own", std::round(frame.own_ns));
    json.Put("usual", std::round(frame.usual_ns));
  });
}

}  // namespace

void WritePictures(const FindingPictures& pictures, JsonWriter& json) {
  if (pictures.timeline) {
    const RankTimeline& timeline = *pictures.timeline;
    json.Object("timeline", [&] { WriteRankTimeline(timeline, json); });
  }
  if (pictures.waits) {
    const WaitGraph& graph = *pictures.waits;
    json.Object("wait_graph", [&] { WriteWaitGraph(graph, json); });
  }
  json.Objects("flames", pictures.flames,
               [&](const FlameComparison& comparison) { WriteFlameComparison(comparison, json); });
}

}  // namespace planetrace::report
