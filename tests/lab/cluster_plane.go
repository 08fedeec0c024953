package lab

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The sandbox has one control plane, and a network and a /run of its own, so these can be fixed.
const (
	planeDir = "/run/lab/cluster"
	// CertDir has the tls.crt and tls.key with which anything may serve at ClusterIP.
	CertDir    = planeDir
	planeCert  = CertDir + "/tls.crt"
	planeKey   = CertDir + "/tls.key"
	kubeconfig = planeDir + "/kubeconfig"
	adminToken = "lab"

	// ClusterIP is the address of the nodes and of the API server. It is also the first of the
	// service range, so that pods reach the API server with no kube-proxy.
	ClusterIP    = "192.0.2.1"
	serviceRange = "192.0.2.0/24"
	apiServer    = "https://" + ClusterIP

	featureGates = "--feature-gates=DRAConsumableCapacity=true,DRAPartitionableDevices=true"
	controllers  = "serviceaccount,root-ca-cert-publisher,resource-claim-controller,garbagecollector," +
		"clusterrole-aggregation,daemonset,deployment,replicaset,job,disruption,endpointslice"
)

const kubeconfigText = `apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "` + apiServer + `", certificate-authority: ` + planeCert + `}}]
users: [{name: lab, user: {token: ` + adminToken + `}}]
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
current-context: lab
`

// ControlPlane is the part of a cluster that all the tests of a program share. A test that stops
// one of its parts must not run in parallel with others, and must start it again.
type ControlPlane struct {
	Etcd, APIServer, ControllerManager, Scheduler *Part

	http http.Client
}

func startControlPlane(t TB) *ControlPlane {
	t.Helper()
	Check(t, addClusterIP())
	p := &ControlPlane{http: http.Client{Timeout: Patience, Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: writeCertificate(t)},
	}}}
	WriteFile(t, kubeconfig, kubeconfigText, 0o644)
	WriteFile(t, planeDir+"/tokens.csv", adminToken+",admin,admin,system:masters\n", 0o600)

	part := func(name, health string, flags ...string) *Part {
		program := Tool(t, "kubernetes", "bin", name)
		return &Part{
			Log:     filepath.Join(planeDir, name+".log"),
			command: func() *exec.Cmd { return thrifty(exec.Command(program, flags...)) },
			ready:   func() bool { return p.answers(health) },
		}
	}
	serving := []string{"--tls-cert-file=" + planeCert, "--tls-private-key-file=" + planeKey, featureGates}
	controlling := append([]string{
		"--kubeconfig=" + kubeconfig, "--leader-elect=false", "--kube-api-qps=5000", "--kube-api-burst=5000",
	}, serving...)
	p.Etcd = part("etcd", "http://127.0.0.1:2379/health",
		"--data-dir="+planeDir+"/etcd", "--logger=zap", "--log-level=error")
	p.APIServer = part("kube-apiserver", apiServer+"/readyz", append([]string{
		"--etcd-servers=http://127.0.0.1:2379", "--advertise-address=" + ClusterIP, "--secure-port=443",
		"--service-cluster-ip-range=" + serviceRange, "--token-auth-file=" + planeDir + "/tokens.csv",
		"--authorization-mode=RBAC", "--allow-privileged", "--enable-priority-and-fairness=false", "--enable-aggregator-routing",
		"--service-account-issuer=" + apiServer, "--service-account-key-file=" + planeKey,
		"--service-account-signing-key-file=" + planeKey, "--kubelet-preferred-address-types=InternalIP",
		"--enable-admission-plugins=PodNodeSelector", "--disable-admission-plugins=TaintNodesByCondition",
	}, serving...)...)
	p.ControllerManager = part("kube-controller-manager", apiServer+":10257/healthz",
		append([]string{"--controllers=" + controllers, "--root-ca-file=" + planeCert}, controlling...)...)
	p.Scheduler = part("kube-scheduler", apiServer+":10259/readyz", controlling...)

	// A node's kubelet takes longer to start than these two, and nothing is lost while they do.
	p.Etcd.launch(t)
	p.APIServer.Start(t)
	p.ControllerManager.launch(t)
	p.Scheduler.launch(t)
	return p
}

// thrifty has a Go program spend memory to save CPU time.
func thrifty(cmd *exec.Cmd) *exec.Cmd {
	cmd.Env = append(cmd.Environ(), "GOGC=400")
	return cmd
}

// call returns the status and the body of the answer to an administrator's request.
func (p *ControlPlane) call(method, url, body string) (int, []byte, error) {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	request.Header.Set("Authorization", "Bearer "+adminToken)
	request.Header.Set("Content-Type", "application/json")
	response, err := p.http.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	return response.StatusCode, answer, err
}

func (p *ControlPlane) answers(url string) bool {
	status, _, err := p.call(http.MethodGet, url, "")
	return err == nil && status == http.StatusOK
}

// get reports whether it could read an object.
func (p *ControlPlane) get(url string, object any) bool {
	status, answer, err := p.call(http.MethodGet, url, "")
	return err == nil && status == http.StatusOK && json.Unmarshal(answer, object) == nil
}

// writeCertificate writes the one certificate that every server shows, and returns it as a pool.
func writeCertificate(t TB) *x509.CertPool {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Check(t, err)
	template := &x509.Certificate{
		NotAfter: time.Now().Add(24 * time.Hour), IPAddresses: []net.IP{net.ParseIP(ClusterIP)},
		IsCA: true, BasicConstraintsValid: true,
	}
	template.Subject.CommonName = "lab"
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	Check(t, err)
	secret, err := x509.MarshalECPrivateKey(key)
	Check(t, err)
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	WriteFile(t, planeCert, string(text), 0o644)
	Check(t, os.WriteFile(planeKey, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: secret}), 0o600))
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(text)
	return pool
}

func addClusterIP() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo:cluster")
	if err != nil {
		return err
	}
	if err := request.SetInet4Addr(net.ParseIP(ClusterIP).To4()); err != nil {
		return err
	}
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFADDR, request); err != nil {
		return fmt.Errorf("giving the sandbox the address %s: %w", ClusterIP, err)
	}
	return nil
}
