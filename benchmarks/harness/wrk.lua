-- Sends ready-made requests in a cycle, and counts the replies that are as expected.
-- Arguments: a file of requests that each end in NUL, where to start, the status, the body's text,
-- and a connection's mean pause between requests, in milliseconds.

local requests, count, at, status_wanted, text_wanted = {}, 0, 0, nil, nil
local find = string.find
-- Globals, so that done() can read them from the thread.
wrong, example = 0, ''

function init(args)
  local file = assert(io.open(args[1], 'rb'))
  for request in file:read('*a'):gmatch('%Z+') do
    count = count + 1
    requests[count] = request
  end
  file:close()
  at, status_wanted, text_wanted = tonumber(args[2]), tonumber(args[3]), args[4]
  local pause = tonumber(args[5])
  if pause > 0 then delay = function() return math.random(0, 2 * pause) end end
end

function request()
  at = at % count + 1
  return requests[at]
end

function response(status, _, body)
  if status ~= status_wanted or not find(body, text_wanted, 1, true) then
    wrong, example = wrong + 1, status .. ' ' .. body
  end
end
