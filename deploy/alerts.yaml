# Prometheus alert rules for a live job with monitor.port set, scraped under the job name "ps-trainer".
# The limits follow from passes.minutes and passes.dump_every.
groups:
  - name: ps-trainer
    rules:
      - alert: TrainerDown
        expr: up{job="ps-trainer"} == 0 or absent(up{job="ps-trainer"})
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The job does not answer. `ps-trainer status OUTPUT` says why it ended.

      - alert: TrainerBehind
        # A job that is catching up on history is behind too, but its lag falls.
        expr: |
          ps_trainer_lag_seconds > ps_trainer_pass_length_seconds + clamp(2 * ps_trainer_pass_length_seconds, 900, 7200)
          and ps_trainer_lag_seconds > 1.5 * ps_trainer_pass_length_seconds
          and delta(ps_trainer_lag_seconds[2h]) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: Training is {{ $value | humanizeDuration }} behind, and is not catching up.

      - alert: TrainerDumpStale
        # A healthy job's dump is behind by up to one pass less than the interval.
        expr: |
          ps_trainer_dump_lag_seconds - ps_trainer_lag_seconds
          > clamp_min(ps_trainer_dump_interval_seconds - ps_trainer_pass_length_seconds / 2, 3 * 3600)
        for: 10m
        labels: {severity: page}
        annotations:
          summary: The served model is {{ $value | humanizeDuration }} of data behind training.

      - alert: TrainerDataLate
        expr: ps_trainer_waiting_seconds > ps_trainer_pass_length_seconds + clamp(ps_trainer_pass_length_seconds, 900, 3600)
        labels: {severity: warning}
        annotations:
          summary: A partition has been awaited for {{ $value | humanizeDuration }}. `status` names it.

      - alert: TrainerPassSlow
        expr: ps_trainer_working_seconds > clamp_min(ps_trainer_pass_length_seconds, 900)
        labels: {severity: warning}
        annotations:
          summary: Training or saving one pass has taken {{ $value | humanizeDuration }} so far.

      - alert: TrainerHeld
        expr: ps_trainer_held == 1
        labels: {severity: warning}
        annotations:
          summary: The guard is holding the model back. `status` says why.

      - alert: TrainerRolledBack
        expr: increase(ps_trainer_events_total{kind=~"rollback|fallback"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The job went back to an earlier checkpoint ({{ $labels.kind }}). `status` says why.

      - alert: TrainerRestarting
        expr: increase(ps_trainer_events_total{kind="restart"}[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: Processes keep dying. `status` lists the causes.

      - alert: TrainerBadRows
        expr: increase(ps_trainer_bad_rows_total[3h]) > 0.001 * increase(ps_trainer_rows_total[3h])
        labels: {severity: warning}
        annotations:
          summary: More than one row in a thousand cannot be read.

      - alert: TrainerFeatureEmpty
        expr: ps_trainer_feature_empty == 1
        labels: {severity: warning}
        annotations:
          summary: The feature {{ $labels.feature }} has gone empty. `features` shows since when.

      - alert: TrainerMiscalibrated
        # This rule and the next average over short passes, so that one good minute does not start the wait anew.
        expr: |
          (avg_over_time(ps_trainer_predicted_rate[30m]) > 1.5 * avg_over_time(ps_trainer_actual_rate[30m])
            or avg_over_time(ps_trainer_actual_rate[30m]) > 1.5 * avg_over_time(ps_trainer_predicted_rate[30m]))
          and ps_trainer_pass_rows * clamp_min(1800 / ps_trainer_pass_length_seconds, 1) >= 1000
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: The predicted rate has been off the actual one by more than a factor of 1.5 for three hours.

      - alert: TrainerAucFell
        expr: |
          avg_over_time(ps_trainer_auc[30m]) < quantile_over_time(0.5, ps_trainer_auc[1d]) - 0.03
          and ps_trainer_pass_rows * clamp_min(1800 / ps_trainer_pass_length_seconds, 1) >= 1000
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: AUC has been well under the last day's median for three hours.
