def cpu_platform_name():
    """vLLM asks this of a platform plugin before the platform's own module can be imported."""
    return "tests.vllm.cpu_platform.Platform"
