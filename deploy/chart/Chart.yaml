apiVersion: v2
name: fastlb
description: A fast prefill/decode router for SGLang
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0" # The preStop sleep needs it.
