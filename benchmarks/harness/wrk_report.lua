-- Reports a run to `wrk.py`, which appends this to a script that counts in `wrong` and `example`.

local only_thread
function setup(thread) only_thread = thread end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '\nRESULT %d %d %d %d %d %d\n%s',
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.timeout,
    only_thread:get('wrong'), only_thread:get('example')))
end
