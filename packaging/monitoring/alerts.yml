groups:
  - name: gpu-shared
    rules:
      - alert: GPUSharedDown
        expr: up{job="gpu-shared"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "gpu-shared on {{ $labels.instance }} does not answer"
          description: "No new GPU container can start there, and the watchdog is not running. Run `gpu-shared doctor`."

      - alert: GPUSharedCardUnhealthy
        expr: gpu_shared_card_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is lost, hung or needs a reset"
          description: "It takes no new shares. Run `gpu-shared doctor`, and look for Xid errors in `dmesg`."

      - alert: GPUSharedCardUnwatched
        expr: gpu_shared_card_unwatched == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The watchdog gets no samples from GPU {{ $labels.gpu }} on {{ $labels.instance }}"
          description: "A process that goes around the library can exceed its cap there. Run `gpu-shared doctor`."

      # By card, since a share's own series often end with the kill.
      - alert: GPUSharedTenantKilled
        expr: increase(gpu_shared_card_kills_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The watchdog killed a process on GPU {{ $labels.gpu }} of {{ $labels.instance }}"
          description: "`gpu-shared events` says whose it was, and by how much it exceeded its cap."

      - alert: GPUSharedTenantOverCap
        expr: gpu_shared_share_memory_used_bytes > gpu_shared_share_memory_limit_bytes
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} stays over its cap"
          description: "The watchdog is set to only report, cannot kill it, or allows memory that no call could refuse. See `gpu-shared events`."

      - alert: GPUSharedTenantShortOfMemory
        expr: increase(gpu_shared_share_refusals_total[5m]) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} keeps being refused memory"
          description: "{{ if $labels.namespace }}Raise the GPU limit or claim of pod {{ $labels.namespace }}/{{ $labels.pod }}, and create it again.{{ else }}Raise its cap with `gpu-shared set {{ $labels.share }} --memory SIZE`.{{ end }}"

      - alert: GPUSharedCardOverbooked
        expr: gpu_shared_card_memory_booked_bytes + gpu_shared_card_memory_others_bytes > gpu_shared_card_memory_total_bytes
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Processes with no share use memory that is booked for others on GPU {{ $labels.gpu }} of {{ $labels.instance }}"
          description: "A tenant may run out of memory below its cap. `gpu-shared status` lists those processes."
