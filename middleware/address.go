package middleware

import (
	"errors"
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

var errNoAddress = errors.New("middleware: the request's RemoteAddr is not an IP address")

// clientAddr returns the nearest hop that is not a trusted proxy. Each proxy
// appends its own peer to X-Forwarded-For, so the header is read from the right:
// whatever stands further left, the client may have written.
func clientAddr(r *http.Request, trusted []netip.Prefix) (netip.Addr, error) {
	addr, ok := parseHop(r.RemoteAddr)
	if !ok {
		return addr, errNoAddress
	}
	hops := strings.Join(r.Header.Values("X-Forwarded-For"), ",")
	for slices.ContainsFunc(trusted, func(p netip.Prefix) bool { return p.Contains(addr) }) {
		comma := strings.LastIndexByte(hops, ',')
		previous, ok := parseHop(strings.TrimSpace(hops[comma+1:]))
		if !ok {
			break
		}
		addr, hops = previous, hops[:max(0, comma)]
	}
	return addr, nil
}

// parseHop reads an address with or without a port.
func parseHop(s string) (netip.Addr, bool) {
	withPort, err := netip.ParseAddrPort(s)
	addr := withPort.Addr()
	if err != nil {
		addr, err = netip.ParseAddr(s)
	}
	return addr.Unmap().WithZone(""), err == nil
}

// addrKey counts IPv6 by /64, as one subscriber has at least that many addresses.
func addrKey(addr netip.Addr) string {
	if addr.Is4() {
		return addr.String()
	}
	return netip.PrefixFrom(addr, 64).Masked().String()
}
