"""The portal's pages, one module for each section. They reach data only through `ctx.scope`."""
