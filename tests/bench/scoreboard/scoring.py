"""Holds a report's findings against a job's labels, and adds up the scores of many jobs."""

import statistics
from collections import Counter
from dataclasses import dataclass, field

FATAL_KINDS = ("died", "absent", "mismatch", "deadlock", "stalled")
# These say where a job's time goes, and may be true of a job in which nothing was planted.
DESCRIPTIVE_KINDS = ("gpu_idle", "exposed_communication", "exposed_copies")
# Mending one of two faults may give back almost nothing. A report need not name that one.
LEAST_SPEEDUP = 1.05
SPEEDUP_TOLERANCE = 0.1


@dataclass
class Label:
    """A planted fault, and the finding that it should give."""

    fault: str
    kind: str
    ranks: list[int] = field(default_factory=list)
    # They have a part in it, so naming them blames no innocent rank.
    involved: list[int] = field(default_factory=list)
    # Otherwise a finding may name no rank, or the involved ones beside `ranks`.
    exact: bool = True
    cause: str = ""
    stage: int | None = None
    speedup: float | None = None
    function: str = ""  # The finding should name it.

    @property
    def is_masked(self):
        return self.speedup is not None and self.speedup < LEAST_SPEEDUP

    def __str__(self):
        return f"{self.fault}: {outline(vars(self))}"


def outline(finding):
    words = [finding["kind"]]
    if ranks := finding.get("ranks"):
        words.append(str(ranks) if len(ranks) <= 8 else f"[{len(ranks)} ranks]")
    if finding.get("stage") is not None:
        words.append(f"stage {finding['stage']}")
    if finding.get("cause"):
        words.append(f"({finding['cause']})")
    if finding.get("speedup"):
        words.append(f"{finding['speedup']:.2f}x")
    return " ".join(words)


def labels_met_by(finding, labels):
    """One finding may name two slow ranks, and then meets both labels."""
    named = set(finding.get("ranks", []))
    alike = [label for label in labels if label.kind == finding["kind"]]
    for label in alike:
        if label.stage is not None and finding.get("stage") != label.stage:
            continue
        if label.exact and named == set(label.ranks):
            return [label]
        allowed = {*label.ranks, *label.involved}
        if not label.exact and (not named or set(label.ranks) <= named <= allowed):
            return [label]
    together = {rank for label in alike for rank in label.ranks}
    return alike if len(alike) > 1 and named == together else []


@dataclass
class Result:
    """What was said of one job."""

    name: str
    labels: list[Label]
    findings: list[dict]

    @property
    def claims(self):
        """The findings that say that something is wrong."""
        return [finding for finding in self.findings if finding["kind"] not in DESCRIPTIVE_KINDS]

    @property
    def first_is_right(self):
        if not self.labels:
            return not self.claims
        wanted = [label for label in self.labels if label.kind in FATAL_KINDS] or self.labels
        return bool(self.findings and labels_met_by(self.findings[0], wanted))

    @property
    def innocents(self):
        guilty = {rank for label in self.labels for rank in label.ranks + label.involved}
        return {rank for finding in self.findings for rank in finding.get("ranks", [])} - guilty

    def finding_for(self, label):
        return next((f for f in self.findings if label in labels_met_by(f, self.labels)), None)

    def is_right(self, finding):
        """A second finding about the same fault is not."""
        return any(self.finding_for(label) is finding for label in self.labels)

    def speedup_errors(self):
        """Of the findings that are right. One that gives no speedup counts as saying 1."""
        for label in self.labels:
            finding = self.finding_for(label)
            if label.speedup and finding and len(labels_met_by(finding, self.labels)) == 1:
                yield abs((finding.get("speedup") or 1) / label.speedup - 1)

    def details(self):
        """Whether each cause and function of a right finding is right too."""
        for label in self.labels:
            if (finding := self.finding_for(label)) and label.cause:
                yield "cause", finding.get("cause") == label.cause
            if finding and label.function:
                yield "function", label.function in str(finding)

    def misses(self):
        needed = [label for label in self.labels if not label.is_masked]
        checks = {
            "first": self.first_is_right,
            "innocent": not self.innocents,
            "unfound": all(self.finding_for(label) for label in needed),
            "extra": all(map(self.is_right, self.claims)),
            "speedup": all(error <= SPEEDUP_TOLERANCE for error in self.speedup_errors()),
        }
        wrong_details = {what for what, is_right in self.details() if not is_right}
        return [what for what, holds in checks.items() if not holds] + sorted(wrong_details)

    def __str__(self):
        return (
            f"{self.name}\n"
            f"    truth: {'; '.join(map(str, self.labels)) or 'healthy'}\n"
            f"    said:  {'; '.join(map(outline, self.findings[:5])) or 'nothing'}"
        )


def share(part, whole):
    return f"{part}/{whole} {part / whole:6.1%}" if whole else "-"


def print_misses(results):
    for result in results:
        if misses := result.misses():
            print(f"MISS ({', '.join(misses)}) {result}")


def print_kinds(results):
    said, right, planted, found = Counter(), Counter(), Counter(), Counter()
    for result in results:
        for finding in result.claims:
            said[finding["kind"]] += 1
            right[finding["kind"]] += result.is_right(finding)
        for label in result.labels:
            if not label.is_masked:
                planted[label.kind] += 1
                found[label.kind] += result.finding_for(label) is not None
    print(f"\n{'kind':16}{'precision':>18}{'recall':>18}")
    for kind in sorted({*said, *planted}):
        precision, recall = share(right[kind], said[kind]), share(found[kind], planted[kind])
        print(f"{kind:16}{precision:>18}{recall:>18}")


def print_scores(results):
    print_kinds(results)
    healthy = [result for result in results if not result.labels]
    details = [detail for result in results for detail in result.details()]
    errors = sorted(error for result in results for error in result.speedup_errors())
    rows = {
        "first finding right": [result.first_is_right for result in results],
        "  of healthy jobs": [result.first_is_right for result in healthy],
        "an innocent rank blamed": [bool(result.innocents) for result in results],
        "cause right": [is_right for what, is_right in details if what == "cause"],
        "function named": [is_right for what, is_right in details if what == "function"],
        "speedup within 10%": [error <= SPEEDUP_TOLERANCE for error in errors],
    }
    print()
    for name, outcomes in rows.items():
        if outcomes:
            print(f"{name:34}{share(sum(outcomes), len(outcomes)):>18}")
    if errors:
        print(f"error of speedup: median {statistics.median(errors):.1%}, worst {errors[-1]:.1%}")
