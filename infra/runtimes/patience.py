"""A job runs on without its flow, so a break in the network should not fail its task."""

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

patiently = retry(
    retry=retry_if_exception_type(OSError), stop=stop_after_delay(60), wait=wait_fixed(2), reraise=True
)
