// Package middleware guards a net/http server with a trap.
package middleware
