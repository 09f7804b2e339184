-- wrk's script. Its arguments are the API key and the request body, and its last line of output is JSON.
function init(args)
  wrk.method, wrk.body = "POST", args[2]
  wrk.headers["Authorization"] = "Bearer " .. args[1]
  wrk.headers["Content-Type"] = "application/json"
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"responses": %d, "seconds": %f, "p50_ms": %f, "p99_ms": %f, "failures": %d}',
    summary.requests, summary.duration / 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    errors.status + errors.connect + errors.read + errors.write + errors.timeout
  ))
end
