// Makes checks from many callers: through the SDK, or with one fetch for each.
// For each line of input, which is a number of seconds, it prints the checks made a second.

import { randomUUID } from 'node:crypto'
import { createInterface } from 'node:readline'
import { Tidegate } from '../../../sdk/typescript/dist/esm/index.js'

const [way, callers] = process.argv.slice(2)
const { TIDEGATE_URL, TIDEGATE_SECRET_KEY, TIDEGATE_PROJECT_ID } = process.env
const tenants = Array.from({ length: 100 }, () => randomUUID())
const subjects = Array.from({ length: 1000 }, (_, n) => ({ key: randomUUID(), tenant: tenants[n % 100] }))

const limit = 1_000_000_000
const rates = [`${limit}/minute`, `${limit}/hour`, { rate: `${limit}/hour`, scope: 'tenant' }]
const limits = [
  { id: `key-${limit}.1m`, limit, window_ms: 60_000, algorithm: 'sliding', scope: 'key' },
  { id: `key-${limit}.1h`, limit, window_ms: 3_600_000, algorithm: 'sliding', scope: 'key' },
  { id: `tenant-${limit}.1h`, limit, window_ms: 3_600_000, algorithm: 'sliding', scope: 'tenant' },
]
const headers = { authorization: `Bearer ${TIDEGATE_SECRET_KEY}`, 'content-type': 'application/json' }
const tidegate = new Tidegate({ timeoutMs: 10_000 })

const check = {
  sdk: (subject) => tidegate.check(rates, subject),
  async fetch({ key, tenant }) {
    const project = { project_id: TIDEGATE_PROJECT_ID, env: 'live' }
    const body = JSON.stringify({ ...project, key_id: key, tenant_id: tenant, limits })
    const response = await fetch(`${TIDEGATE_URL}/v1/ratelimit/check`, { method: 'POST', headers, body })
    return response.json()
  },
}[way]

for await (const seconds of createInterface({ input: process.stdin })) {
  const start = performance.now()
  let count = 0
  const caller = async () => {
    while (performance.now() < start + seconds * 1000) {
      const verdict = await check(subjects[count++ % subjects.length])
      if (!verdict.allowed || !verdict.metered) throw new Error(JSON.stringify(verdict))
    }
  }
  await Promise.all(Array.from({ length: Number(callers) }, caller))
  console.log((count * 1000) / (performance.now() - start))
}
