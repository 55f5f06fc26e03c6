# Prometheus alert rules for `ps-trainer serve`, scraped under the job name "ps-trainer-serve".
# The limit on the model's age follows from how often the job publishes. Set the one on latency to what your callers allow.
groups:
  - name: ps-trainer-serve
    rules:
      - alert: ServingDown
        expr: up{job="ps-trainer-serve"} == 0 or absent(up{job="ps-trainer-serve"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: A server does not answer.

      - alert: ServingNotReady
        expr: ps_trainer_serve_ready == 0
        for: 15m
        labels: {severity: page}
        annotations:
          summary: A server has no model. Its log says what it waits for.

      - alert: ServingCannotRefresh
        # The age also grows while a call to the store hangs, which raises no error.
        expr: ps_trainer_serve_refresh_age_seconds > 15 * 60 and ps_trainer_serve_ready == 1
        labels: {severity: warning}
        annotations:
          summary: A server has not caught up with the output for {{ $value | humanizeDuration }}. Its log says why.

      - alert: ServingModelOld
        # The next dump's data is whole after one interval. It gets half of one more to land and be trained, or three hours.
        expr: |
          ps_trainer_serve_model_age_seconds
          > ps_trainer_serve_dump_interval_seconds + clamp_min(ps_trainer_serve_dump_interval_seconds / 2, 3 * 3600)
        for: 10m
        labels: {severity: page}
        annotations:
          summary: The served model has seen no data of the last {{ $value | humanizeDuration }}.

      - alert: ServingFails
        expr: |
          sum(rate(ps_trainer_serve_requests_total{route!="other", status=~"5.."}[5m]))
          > 0.01 * sum(rate(ps_trainer_serve_requests_total{route!="other"}[5m]))
        for: 5m
        labels: {severity: page}
        annotations:
          summary: More than one request in a hundred fails. Status 503 means overload, so add cores or replicas.

      - alert: ServingRefusesRequests
        expr: |
          sum(rate(ps_trainer_serve_requests_total{route!="other", status=~"4.."}[5m]))
          > 0.01 * sum(rate(ps_trainer_serve_requests_total{route!="other"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than one request in a hundred is wrong. Callers get the cause in each reply.

      - alert: ServingCallersLackColumn
        expr: sum by (column, agent) (rate(ps_trainer_serve_lacking_requests_total[30m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The caller {{ $labels.agent }} does not send {{ $labels.column }} yet, so typical values stand in for it.

      - alert: ServingSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(ps_trainer_serve_request_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred takes {{ $value | humanizeDuration }} or longer.

      - alert: ServingUnknownIds
        expr: |
          sum by (feature) (rate(ps_trainer_serve_unknown_ids_total[30m]))
          > 0.5 * sum by (feature) (rate(ps_trainer_serve_ids_total[30m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The model lacks most ids of {{ $labels.feature }}. Callers may write them in another way than the logs do.

      - alert: ServingScoresShifted
        # The gap between the hour's mean and the day's, against the sum of their mean absolute scores.
        # For positive scores, a fifth of that sum is a factor of 1.5. It also suits a regression whose mean is near zero.
        expr: |
          abs(
            sum by (label) (rate(ps_trainer_serve_positive_scores_total[1h]) - rate(ps_trainer_serve_negative_scores_total[1h]))
            / sum by (label) (rate(ps_trainer_serve_score_count[1h]))
            -
            sum by (label) (rate(ps_trainer_serve_positive_scores_total[1d]) - rate(ps_trainer_serve_negative_scores_total[1d]))
            / sum by (label) (rate(ps_trainer_serve_score_count[1d]))
          ) > 0.2 * (
            sum by (label) (rate(ps_trainer_serve_positive_scores_total[1h]) + rate(ps_trainer_serve_negative_scores_total[1h]))
            / sum by (label) (rate(ps_trainer_serve_score_count[1h]))
            +
            sum by (label) (rate(ps_trainer_serve_positive_scores_total[1d]) + rate(ps_trainer_serve_negative_scores_total[1d]))
            / sum by (label) (rate(ps_trainer_serve_score_count[1d]))
          )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The mean score of {{ $labels.label }} is far off the last day's.
