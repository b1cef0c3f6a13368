module github.com/speedtrap/speedtrap/bench

go 1.26.0

require github.com/speedtrap/speedtrap v0.0.0

replace github.com/speedtrap/speedtrap => ../
