# For each alert rule: cases that fire it at some moment, and cases that never do, most of them just short of its limit.
# Series are in promtool's notation, with a sample each minute unless `step` gives other minutes.
# Their names lack the prefix `ps_trainer_`, or `ps_trainer_serve_` for the rules of `serve`.
# Write a run of zeros as 0+0x5, since YAML reads 0x5 as a number.

TrainerDown:
  fires:
    - {up: 1x5 0x10}
    - {up: 1x5 stale _x10}  # the target has left the service discovery
  quiet:
    - {up: 1x5 0x3 1x10}

TrainerBehind:
  fires:
    - {step: 5, pass_length_seconds: 3600x45, lag_seconds: 0+300x45}
    - {step: 30, pass_length_seconds: 86400x75, lag_seconds: 0+1800x75}
  quiet:
    - {step: 5, pass_length_seconds: 3600x36, lag_seconds: 0+300x36}
    - {step: 5, pass_length_seconds: 3600x45, lag_seconds: 900000-9000x45}  # catching up
    - {step: 30, pass_length_seconds: 86400x60, lag_seconds: 0+1800x60}  # a day that takes six hours to land and train

TrainerDumpStale:
  fires:
    - &hourly {pass_length_seconds: 3600x15, dump_interval_seconds: 3600x15, lag_seconds: 60x15, dump_lag_seconds: 14460x15}
    - {<<: *hourly, pass_length_seconds: 86400x15, dump_interval_seconds: 86400x15, dump_lag_seconds: 86460x15}
  quiet:
    - {<<: *hourly, dump_lag_seconds: 7260x15}
    - {<<: *hourly, dump_interval_seconds: 86400x15, dump_lag_seconds: 82860x15}  # 23 hours after a daily dump

TrainerDataLate:
  fires:
    - {pass_length_seconds: 60, waiting_seconds: 1020}
    - {pass_length_seconds: 3600, waiting_seconds: 7260}
    - {pass_length_seconds: 86400, waiting_seconds: 90060}
  quiet:
    - {pass_length_seconds: 60, waiting_seconds: 960}
    - {pass_length_seconds: 3600, waiting_seconds: 7200}
    - {pass_length_seconds: 86400, waiting_seconds: 90000}

TrainerPassSlow:
  fires:
    - {pass_length_seconds: 60, working_seconds: 960}
    - {pass_length_seconds: 3600, working_seconds: 3660}
  quiet:
    - {pass_length_seconds: 60, working_seconds: 840}
    - {pass_length_seconds: 3600, working_seconds: 3540}

TrainerHeld:
  fires: [{held: 0 1}]
  quiet: [{held: 0 0}]

TrainerRolledBack:
  fires:
    - {'events_total{kind="rollback"}': 2 2 3}
    - {'events_total{kind="fallback"}': 0 0 1}
  quiet:
    - {'events_total{kind="rollback"}': 2 2 2, 'events_total{kind="restart"}': 0 0 1}

TrainerRestarting:
  fires: [{step: 5, 'events_total{kind="restart"}': 0x12 1 2 3 4}]
  quiet: [{step: 5, 'events_total{kind="restart"}': 9x12 10 11 11 11}]

TrainerBadRows:
  fires: [{rows_total: 0+10000x5, bad_rows_total: 0+12x5}]
  quiet:
    - {rows_total: 0+10000x5, bad_rows_total: 0+8x5}
    - {rows_total: 0+0x5, bad_rows_total: 0+0x5}

TrainerFeatureEmpty:
  fires: [{'feature_empty{feature="user"}': 0 1}]
  quiet: [{'feature_empty{feature="user"}': 0 0}]

TrainerMiscalibrated:
  fires:
    - &high {step: 10, pass_length_seconds: 3600x20, pass_rows: 5000x20, actual_rate: 0.1x20, predicted_rate: 0.16x20}
    - {<<: *high, predicted_rate: 0.06x20}
    - {<<: *high, pass_length_seconds: 60x20, pass_rows: 50x20}
  quiet:
    - {<<: *high, predicted_rate: 0.14x20}
    - {<<: *high, pass_rows: 500x20}
    - {<<: *high, predicted_rate: 0.16x11 0.1x8}

TrainerAucFell:
  fires:
    - &fell {step: 30, pass_length_seconds: 3600x40, pass_rows: 5000x40, auc: 0.8x30 0.76x9}
  quiet:
    - {<<: *fell, auc: 0.8x30 0.78x9}
    - {<<: *fell, pass_rows: 500x40}

ServingDown:
  fires:
    - {up: 1x5 0x5}
    - {up: 1x5 stale _x5}
  quiet:
    - {up: 1x5 0 1x5}

ServingNotReady:
  fires: [{ready: 0+0x20}]
  quiet: [{ready: 0x10 1x10}]

ServingCannotRefresh:
  fires: [{ready: 1x20, refresh_age_seconds: 0+60x20}]
  quiet:
    - {ready: 1x14, refresh_age_seconds: 0+60x14}
    - {ready: 0+0x20, refresh_age_seconds: 0+60x20}

ServingModelOld:
  fires:
    - {step: 10, dump_interval_seconds: 3600x26, model_age_seconds: 0+600x26}
    - {step: 30, dump_interval_seconds: 86400x74, model_age_seconds: 0+1800x74}
  quiet:
    - {step: 10, dump_interval_seconds: 3600x24, model_age_seconds: 0+600x24}
    - {step: 30, dump_interval_seconds: 86400x95, model_age_seconds: 21600+1800x47 21600+1800x47}  # each day's dump at 06:00

ServingFails:
  fires:
    - {'requests_total{route="predict", status="200"}': 0+1000x10, 'requests_total{route="predict", status="503"}': 0+12x10}
  quiet:
    - {'requests_total{route="predict", status="200"}': 0+1000x10, 'requests_total{route="predict", status="503"}': 0+8x10}
    - {'requests_total{route="predict", status="200"}': 0+1000x10, 'requests_total{route="other", status="503"}': 0+99x10}
    - {'requests_total{route="predict", status="200"}': 0+0x10, 'requests_total{route="predict", status="503"}': 0+0x10}

ServingRefusesRequests:
  fires:
    - {'requests_total{route="infer", status="200"}': 0+1000x15, 'requests_total{route="infer", status="400"}': 0+12x15}
  quiet:
    - {'requests_total{route="infer", status="200"}': 0+1000x15, 'requests_total{route="infer", status="400"}': 0+8x15}
    - {'requests_total{route="infer", status="200"}': 0+1000x15, 'requests_total{route="other", status="400"}': 0+99x15}

ServingCallersLackColumn:
  fires: [{step: 5, 'lacking_requests_total{column="price", address="::1", agent="ranker"}': 0+1x15}]
  quiet: [{step: 5, 'lacking_requests_total{column="price", address="::1", agent="ranker"}': 0+1x3 3x20}]

ServingSlow:
  fires:
    - &slow
      request_seconds_bucket{route="predict", le="0.1"}: 0+980x15
      request_seconds_bucket{route="predict", le="0.25"}: 0+1000x15
      request_seconds_bucket{route="predict", le="+Inf"}: 0+1000x15
  quiet:
    - {<<: *slow, 'request_seconds_bucket{route="predict", le="0.1"}': 0+995x15}

ServingUnknownIds:
  fires: [{step: 5, 'ids_total{feature="user"}': 0+100x10, 'unknown_ids_total{feature="user"}': 0+55x10}]
  quiet: [{step: 5, 'ids_total{feature="user"}': 0+100x10, 'unknown_ids_total{feature="user"}': 0+45x10}]

ServingScoresShifted:
  fires:
    - &doubled
      step: 30
      score_count{label="click"}: 0+100x54
      positive_scores_total{label="click"}: 0+10x47 490+20x6
      negative_scores_total{label="click"}: 0+0x54
  quiet:
    - {<<: *doubled, 'positive_scores_total{label="click"}': 0+10x47 483+13x6}
