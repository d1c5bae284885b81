# Prometheus alert rules. Name this file under `rule_files`, and scrape with `job_name: gpuadmit`.
groups:
  - name: gpuadmit
    rules:
      - alert: GpuadmitDown
        # A daemon whose ledger does not answer is still scraped, but without its gauges.
        expr: up{job="gpuadmit"} unless on (job, instance) gpuadmit_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "gpuadmitd on {{ $labels.instance }} does not answer. See journalctl -u gpuadmitd."

      - alert: GpuadmitDeviceFaulted
        expr: gpuadmit_device_health{health="FAULTED"} == 1
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.device_ordinal }} on {{ $labels.instance }} has faulted. Run gpuadmit doctor."

      - alert: GpuadmitDriverUnreadable
        expr: >-
          gpuadmit_driver_failing == 1
          or on (job, instance) gpuadmit_device_health{health="UNKNOWN"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "gpuadmitd on {{ $labels.instance }} cannot read its GPUs. Run gpuadmit doctor."

      - alert: GpuadmitStoreFailing
        expr: gpuadmit_store_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "gpuadmitd on {{ $labels.instance }} cannot store grants. Is its disk full?"

      - alert: GpuadmitMemoryUsedWithoutGrant
        expr: sum without (state) (gpuadmit_device_bytes{state=~"foreign|orphan|overrun"}) > 2 * 1024 ^ 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 2 GiB of GPU {{ $labels.device_ordinal }} on {{ $labels.instance }} has no grant. See gpuadmit status."

      - alert: GpuadmitHolderLate
        expr: gpuadmit_recall_late == 1
        labels: {severity: warning}
        annotations:
          summary: "Grant {{ $labels.grant }} of {{ $labels.user }} on {{ $labels.instance }} has not yielded for {{ $labels.for_user }}. See gpuadmit status."

      - alert: GpuadmitQueueStuck
        expr: >-
          gpuadmit_waiters > 0
          unless ignoring (reason) increase(gpuadmit_decisions_total{reason="GRANTED"}[1h]) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Requests on {{ $labels.instance }} have waited for an hour, and none was granted."
