//! Expected values come from tests/fixtures, which tools/make_fixtures.py writes.

mod families;
mod support;
