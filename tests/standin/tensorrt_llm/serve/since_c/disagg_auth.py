import hmac
import json

HEADER = "x-trtllm-disagg-auth"


def request_requires_internal_disagg_auth(request):
    return getattr(request.disaggregated_params, "encoded_opaque_state", None) is not None


def validate_internal_disagg_request(key, request, headers):
    if key and request_requires_internal_disagg_auth(request):
        signed = {"ctx_info_endpoint": None, "encoded_opaque_state": request.disaggregated_params.encoded_opaque_state}
        digest = hmac.digest(key.encode(), json.dumps(signed, separators=(",", ":")).encode(), "sha256")
        if (headers or {}).get(HEADER) != f"sha256={digest.hex()}":
            raise ValueError("Invalid internal disaggregated request authentication")
