def extract_trace_headers(headers):
    return {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
