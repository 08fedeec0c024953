apiVersion: v2
name: gpu-shared
description: Lets pods share NVIDIA GPUs, each within an enforced cap
type: application
version: 0.1.0
# A device plugin can name CDI devices from 1.29, and admission policies are stable from 1.30.
kubeVersion: ">= 1.30.0-0"
