// Package sdks holds the recipes of docs/sdks.md, and tests each with the real
// SDK against a local mock. They are for copying, not for importing.
package sdks
