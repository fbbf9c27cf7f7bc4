-- Makes reservations and settles them. Each connection sends a settle if any reservation is open.
-- Arguments: as for harness/wrk.lua, with requests that reserve. A pair of them is two replies.

local requests, count, at, open, settle_head = {}, 0, 0, {}, nil
wrong, example = 0, '' -- Globals, so that done() can read them from the thread.

function init(args)
  local file = assert(io.open(args[1], 'rb'))
  for request in file:read('*a'):gmatch('%Z+') do
    count = count + 1
    requests[count] = request
  end
  file:close()
  at = tonumber(args[2])
  settle_head = requests[1]:match('^(.*Content%-Length: )'):gsub('/reserve', '/settle')
end

function request()
  local reservation = table.remove(open)
  if reservation then
    local body = '{"reservation":"' .. reservation .. '","amounts":{"tokens":300}}'
    return settle_head .. #body .. '\r\n\r\n' .. body
  end
  at = at % count + 1
  return requests[at]
end

function response(status, _, body)
  if body == '{"applied":true,"metered":true}' then return end
  local _, before = body:find('"reservation":"', 1, true)
  if status == 200 and before then
    open[#open + 1] = body:sub(before + 1, -3)
  else
    wrong, example = wrong + 1, status .. ' ' .. body
  end
end
