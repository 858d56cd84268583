# Alert rules for Prometheus. Add this file to its `rule_files`; docs/operating.md has the metrics.
groups:
  - name: planetrace-jobs
    rules:
      - alert: PlanetraceJobStandsStill
        # Its own longest step, such as one with a checkpoint, says how long is too long.
        expr: >
          min by (job_name, uid) (planetrace_job_progress_age_seconds)
          > clamp_min(2 * max by (job_name, uid) (planetrace_job_longest_step_seconds), 300)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} makes no progress. `planetrace stacks` shows where it is."
      - alert: PlanetraceJobSlowedDown
        expr: >
          max by (job_name, uid) (planetrace_job_usual_step_seconds)
          > 1.2 * max by (job_name, uid) (quantile_over_time(0.5, planetrace_job_usual_step_seconds[3h]) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The steps of job {{ $labels.job_name }} take a fifth longer than they did."
      - alert: PlanetraceJobWaitsForData
        expr: max by (job_name, uid) (planetrace_job_phase_ratio{phase="loading"}) > 0.15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} spends over 15% of its steps waiting for batches."
      - alert: PlanetraceJobLostRanks
        # A job that has ended has no series, and so fires nothing.
        expr: >
          sum by (job_name, uid) (planetrace_job_ranks)
          < max_over_time(sum by (job_name, uid) (planetrace_job_ranks)[30m:1m])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has fewer ranks than it had. `planetrace capture --last 30min` shows how they ended."
  - name: planetrace-daemons
    rules:
      - alert: PlanetraceDropsEvents
        expr: increase(planetrace_dropped_events_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "Captures on {{ $labels.instance }} have dropped events."
      - alert: PlanetraceSpoolFills
        expr: planetrace_spool_bytes / planetrace_spool_limit_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The spool on {{ $labels.instance }} is nearly full of captures that nobody has fetched."
