// The check route on Fastify and rate-limiter-flexible. Its Redis limiter has only fixed windows
// and charges each limit on its own, which is less work than Tidegate does.

import Fastify from 'fastify'
import Redis from 'ioredis'
import { RateLimiterRedis, RateLimiterRes } from 'rate-limiter-flexible'

const { PORT, REDIS_URL, SECRET_KEY } = process.env
const authorization = `Bearer ${SECRET_KEY}`
const redis = new Redis(REDIS_URL, { enableAutoPipelining: true })

const object = (properties, required = Object.keys(properties)) =>
  ({ type: 'object', properties, required })
const between = (minimum, maximum) => ({ type: 'integer', minimum, maximum })
const [string, integer, boolean] = ['string', 'integer', 'boolean'].map((type) => ({ type }))
const uuid = { type: 'string', pattern: '^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$' }

const limitSchema = object({
  id: { type: 'string', pattern: '^[a-z0-9][a-z0-9._-]{0,63}$' },
  limit: between(1, 1_000_000_000),
  window_ms: between(1000, 2_678_400_000),
  algorithm: { enum: ['sliding', 'fixed'] },
  scope: { enum: ['key', 'tenant'] },
})
const checkSchema = object({
  project_id: uuid,
  env: { enum: ['live', 'test'] },
  key_id: uuid,
  tenant_id: uuid,
  cost: { ...between(0, 1000), default: 1 },
  limits: { type: 'array', minItems: 1, maxItems: 8, items: limitSchema },
})
const stateSchema = object({
  id: string,
  scope: string,
  limit: integer,
  window_ms: integer,
  allowed: boolean,
  remaining: integer,
  reset_after_ms: integer,
})
const verdictSchema = object({
  allowed: boolean,
  metered: boolean,
  now_ms: integer,
  denied_by: { ...string, nullable: true },
  retry_after_ms: { ...integer, nullable: true },
  limits: { type: 'array', items: stateSchema },
  skipped: { type: 'array', items: string },
  headers: object({
    'X-RateLimit-Limit': string,
    'X-RateLimit-Remaining': string,
    'X-RateLimit-Reset': string,
    'RateLimit-Policy': string,
    RateLimit: string,
  }),
})

const limiters = new Map()

function limiterFor({ id, limit, window_ms }) {
  const name = `${id}:${window_ms}:${limit}`
  let limiter = limiters.get(name)
  if (!limiter) {
    const options = { keyPrefix: name, points: limit, duration: window_ms / 1000 }
    limiter = new RateLimiterRedis({ storeClient: redis, ...options })
    limiters.set(name, limiter)
  }
  return limiter
}

// A denial is a rejection that carries the result.
function resultOfDenial(reason) {
  if (reason instanceof RateLimiterRes) return reason
  throw reason
}

function consume(check, limit) {
  const subject = limit.scope === 'key' ? check.key_id : check.tenant_id
  const name = `${check.project_id}:${check.env}:${subject}`
  return limiterFor(limit).consume(name, check.cost).catch(resultOfDenial)
}

function verdict(limits, results) {
  const now = Date.now()
  const states = limits.map(({ id, scope, limit, window_ms }, index) => ({
    id,
    scope,
    limit,
    window_ms,
    allowed: results[index].consumedPoints <= limit,
    remaining: results[index].remainingPoints,
    reset_after_ms: results[index].msBeforeNext,
  }))
  const refusing = states.find((state) => !state.allowed)
  const shown = refusing ?? states.reduce((a, b) => (b.remaining < a.remaining ? b : a))
  return {
    allowed: !refusing,
    metered: true,
    now_ms: now,
    denied_by: refusing?.id ?? null,
    retry_after_ms: refusing?.reset_after_ms ?? null,
    limits: states,
    skipped: [],
    headers: {
      'X-RateLimit-Limit': `${shown.limit}`,
      'X-RateLimit-Remaining': `${shown.remaining}`,
      'X-RateLimit-Reset': `${Math.ceil((now + shown.reset_after_ms) / 1000)}`,
      'RateLimit-Policy': limits
        .map(({ id, limit, window_ms }) => `"${id}";q=${limit};w=${window_ms / 1000}`)
        .join(', '),
      RateLimit: `"${shown.id}";r=${shown.remaining};t=${Math.ceil(shown.reset_after_ms / 1000)}`,
    },
  }
}

function authenticate(request, reply, done) {
  if (request.headers.authorization === authorization) done()
  else reply.code(401).send({ code: 'UNAUTHENTICATED' })
}

const app = Fastify({ logger: false })
app.post(
  '/v1/ratelimit/check',
  { onRequest: authenticate, schema: { body: checkSchema, response: { 200: verdictSchema } } },
  async ({ body }) =>
    verdict(body.limits, await Promise.all(body.limits.map((limit) => consume(body, limit)))),
)
await app.listen({ host: '127.0.0.1', port: Number(PORT) })
