# For `promtool test rules`. One job hangs, and the other only writes a checkpoint as long as its last.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'planetrace_job_progress_age_seconds{job_name="hung",uid="1"}', values: 0+60x10}
      - {series: 'planetrace_job_longest_step_seconds{job_name="hung",uid="1"}', values: 1x10}
      - {series: 'planetrace_job_progress_age_seconds{job_name="saving",uid="1"}', values: 0+60x10}
      - {series: 'planetrace_job_longest_step_seconds{job_name="saving",uid="1"}', values: 600x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: PlanetraceJobStandsStill}
      - eval_time: 9m
        alertname: PlanetraceJobStandsStill
        exp_alerts:
          - exp_labels: {job_name: hung, uid: "1", severity: critical}
            exp_annotations:
              summary: "Job hung makes no progress. `planetrace stacks` shows where it is."
  - interval: 1m
    input_series:
      - {series: 'planetrace_job_usual_step_seconds{job_name="a",uid="1"}', values: 0x5 1x60 1.5x20}
      - {series: 'planetrace_job_phase_ratio{job_name="a",uid="1",phase="loading"}', values: 0.01x60 0.4x25}
      - {series: 'planetrace_job_ranks{job_name="a",uid="1",instance="1"}', values: 8x85}
      - {series: 'planetrace_job_ranks{job_name="a",uid="1",instance="2"}', values: 8x70 7x15}
    alert_rule_test:
      - {eval_time: 20m, alertname: PlanetraceJobSlowedDown}
      - {eval_time: 60m, alertname: PlanetraceJobWaitsForData}
      - {eval_time: 60m, alertname: PlanetraceJobLostRanks}
      - eval_time: 80m
        alertname: PlanetraceJobSlowedDown
        exp_alerts:
          - exp_labels: {job_name: a, uid: "1", severity: warning}
            exp_annotations: {summary: The steps of job a take a fifth longer than they did.}
      - eval_time: 80m
        alertname: PlanetraceJobWaitsForData
        exp_alerts:
          - exp_labels: {job_name: a, uid: "1", severity: warning}
            exp_annotations: {summary: Job a spends over 15% of its steps waiting for batches.}
      - eval_time: 80m
        alertname: PlanetraceJobLostRanks
        exp_alerts:
          - exp_labels: {job_name: a, uid: "1", severity: critical}
            exp_annotations:
              summary: "Job a has fewer ranks than it had. `planetrace capture --last 30min` shows how they ended."
