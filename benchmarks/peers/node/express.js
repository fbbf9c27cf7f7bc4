// One Express route with address, key and tenant limits: behind Tidegate's middleware, behind
// rate-limiter-flexible on Redis, or behind nothing. The peer takes the key and the tenant on trust.

import express from 'express'
import Redis from 'ioredis'
import { RateLimiterRedis } from 'rate-limiter-flexible'
import { middleware } from '../../../sdk/typescript/dist/esm/express.js'
import { Tidegate } from '../../../sdk/typescript/dist/esm/index.js'

function flexible() {
  const storeClient = new Redis(process.env.REDIS_URL, { enableAutoPipelining: true })
  const points = 1_000_000_000
  const [byAddress, byKey, byTenant] = ['ip', 'key', 'tenant'].map(
    (keyPrefix) => new RateLimiterRedis({ storeClient, keyPrefix, points, duration: 60 }),
  )
  return async (req, res, next) => {
    const [, { remainingPoints, msBeforeNext }] = await Promise.all([
      byAddress.consume(req.ip),
      byKey.consume(req.headers['x-api-key']),
      byTenant.consume(req.headers['x-tenant']),
    ])
    res.setHeader('X-RateLimit-Limit', `${points}`)
    res.setHeader('X-RateLimit-Remaining', `${remainingPoints}`)
    res.setHeader('X-RateLimit-Reset', `${Math.ceil((Date.now() + msBeforeNext) / 1000)}`)
    res.setHeader('RateLimit-Policy', `"key.1m";q=${points};w=60, "tenant.1m";q=${points};w=60`)
    res.setHeader('RateLimit', `"key.1m";r=${remainingPoints};t=${Math.ceil(msBeforeNext / 1000)}`)
    next()
  }
}

const limiter = {
  tidegate: () => middleware(new Tidegate({ timeoutMs: 10_000 })),
  flexible,
  none: () => (req, res, next) => next(),
}[process.argv[2]]

express()
  .set('trust proxy', 'loopback')
  .use(limiter())
  .get('/items', (req, res) => res.json({ metered: req.tidegate?.metered ?? true }))
  .listen(Number(process.env.PORT), '127.0.0.1')
