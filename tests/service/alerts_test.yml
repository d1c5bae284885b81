# For `promtool test rules`. Host `bad` has every trouble, and host `good` none.
rule_files: [../../config/alerts/gpuadmit.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="gpuadmit",instance="gone"}', values: 0x90}
      - {series: 'up{job="gpuadmit",instance="hung"}', values: 1x90}
      - {series: 'gpuadmit_driver_failing{job="gpuadmit",instance="blind"}', values: 1x90}

      - {series: 'gpuadmit_device_health{job="gpuadmit",instance="bad",device_ordinal="0",health="FAULTED"}', values: 1x90}
      - {series: 'gpuadmit_device_health{job="gpuadmit",instance="bad",device_ordinal="1",health="UNKNOWN"}', values: 1x90}
      - {series: 'gpuadmit_store_failing{job="gpuadmit",instance="bad"}', values: 1x90}
      - {series: 'gpuadmit_device_bytes{job="gpuadmit",instance="bad",device_ordinal="0",state="foreign"}', values: 2e9x90}
      - {series: 'gpuadmit_device_bytes{job="gpuadmit",instance="bad",device_ordinal="0",state="orphan"}', values: 2e9x90}
      - {series: 'gpuadmit_recall_late{job="gpuadmit",instance="bad",grant="1-1"}', values: 1x90}
      - {series: 'gpuadmit_waiters{job="gpuadmit",instance="bad"}', values: 2x90}
      - {series: 'gpuadmit_decisions_total{job="gpuadmit",instance="bad",reason="GRANTED"}', values: 7x90}

      - {series: 'up{job="gpuadmit",instance="good"}', values: 1x90}
      - {series: 'gpuadmit_info{job="gpuadmit",instance="good"}', values: 1x90}
      - {series: 'gpuadmit_driver_failing{job="gpuadmit",instance="good"}', values: 0x90}
      - {series: 'gpuadmit_device_health{job="gpuadmit",instance="good",device_ordinal="0",health="FAULTED"}', values: 0x90}
      - {series: 'gpuadmit_device_health{job="gpuadmit",instance="good",device_ordinal="0",health="UNKNOWN"}', values: 0x90}
      - {series: 'gpuadmit_store_failing{job="gpuadmit",instance="good"}', values: 0x90}
      - {series: 'gpuadmit_device_bytes{job="gpuadmit",instance="good",device_ordinal="0",state="foreign"}', values: 2e9x90}
      - {series: 'gpuadmit_device_bytes{job="gpuadmit",instance="good",device_ordinal="0",state="granted"}', values: 8e10x90}
      - {series: 'gpuadmit_recall_late{job="gpuadmit",instance="good",grant="1-1"}', values: 0x90}
      - {series: 'gpuadmit_waiters{job="gpuadmit",instance="good"}', values: 2x90}
      - {series: 'gpuadmit_decisions_total{job="gpuadmit",instance="good",reason="GRANTED"}', values: 0+1x90}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {value: 1, labels: '{alertname="GpuadmitDown",instance="gone"}'}
          - {value: 1, labels: '{alertname="GpuadmitDown",instance="hung"}'}
          - {value: 1, labels: '{alertname="GpuadmitDriverUnreadable",instance="blind"}'}
          - {value: 1, labels: '{alertname="GpuadmitDriverUnreadable",instance="bad"}'}
          - {value: 1, labels: '{alertname="GpuadmitDeviceFaulted",instance="bad"}'}
          - {value: 1, labels: '{alertname="GpuadmitStoreFailing",instance="bad"}'}
          - {value: 1, labels: '{alertname="GpuadmitMemoryUsedWithoutGrant",instance="bad"}'}
          - {value: 1, labels: '{alertname="GpuadmitHolderLate",instance="bad"}'}
          - {value: 1, labels: '{alertname="GpuadmitQueueStuck",instance="bad"}'}
