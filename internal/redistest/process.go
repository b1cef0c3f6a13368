package redistest

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"time"
)

var errPortTaken = errors.New("port taken")

// process is one run of the server binary.
type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// spawn runs the server in dir and returns once its log holds readyLine.
// Reading the log, not dialling the port, means that a stranger who won the
// port is never mistaken for our server.
func spawn(dir string, args []string, readyLine string) (*process, error) {
	program, err := lookPath(serverProgram())
	if err != nil {
		return nil, err
	}
	log, err := os.Create(filepath.Join(dir, "server.log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()

	p := &process{cmd: exec.Command(program, args...), exited: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = log, log
	p.cmd.SysProcAttr = dieWithParent()
	started := make(chan error)
	go func() {
		// To the kernel the parent is the thread, so it has to outlive the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.exited)
		err := p.cmd.Start()
		started <- err
		if err == nil {
			_ = p.cmd.Wait() // Being killed is its normal end.
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	if err := p.awaitLine(log.Name(), readyLine); err != nil {
		p.kill()
		return nil, err
	}
	return p, nil
}

func (p *process) awaitLine(logPath, line string) error {
	deadline := time.Now().Add(patience)
	for {
		running := p.running() // Asked first, so that the log of a dead server is whole.
		log, err := os.ReadFile(logPath)
		switch {
		case err != nil:
			return err
		case running && bytes.Contains(log, []byte(line)):
			return nil
		case !running && bytes.Contains(log, []byte("already in use")):
			return fmt.Errorf("%w:\n%s", errPortTaken, log)
		case !running || time.Now().After(deadline):
			return fmt.Errorf("%s did not start:\n%s", p.cmd.Path, log)
		}
		time.Sleep(2 * time.Millisecond)
	}
}

func (p *process) running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // It fails only if the process is already gone.
	<-p.exited
}
